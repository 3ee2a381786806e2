"""Checks for users' own tests: fingerprints, audits, host syncs and deterministic allocation."""

from shardinit.checks.allocation import deterministic, empty
from shardinit.checks.audits import Finding, audit
from shardinit.checks.fingerprints import DESCRIBES_LAYOUT, fingerprint
from shardinit.checks.hashing import window_sum
from shardinit.checks.syncs import Sync, detect_syncs, forbid_syncs
