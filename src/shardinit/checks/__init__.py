"""Checks for users' own tests: fingerprints, audits, host syncs and deterministic allocation."""

from shardinit.checks.allocation import deterministic, empty
from shardinit.checks.syncs import Sync, detect_syncs, forbid_syncs

__all__ = ["Sync", "detect_syncs", "deterministic", "empty", "forbid_syncs"]
