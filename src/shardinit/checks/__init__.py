"""Fingerprint, audit, host syncs and deterministic allocation."""
