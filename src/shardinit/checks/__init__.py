"""Checks for users' own tests: fingerprints, audits, host syncs and deterministic allocation.

    assert fingerprint(sharded) == fingerprint(whole)
    assert audit(model) == []
    with forbid_syncs(), deterministic():
        train_step()

They work on any model, however it got its values. `fingerprint` and `audit` gather no tensor: each
rank summarises its own pieces, and ranks exchange the summaries. `window_sum` is one piece's hash.
"""

from shardinit.checks.allocation import deterministic, empty
from shardinit.checks.audits import Finding, audit
from shardinit.checks.differences import Difference, comparable_bytes, differing_tensors
from shardinit.checks.fingerprints import DESCRIBES_LAYOUT, fingerprint
from shardinit.checks.syncs import Sync, detect_syncs, forbid_syncs
from shardinit.kernels import window_sum
