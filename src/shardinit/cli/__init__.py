"""The `shardinit` command."""
