"""Which windows a tensor holds here, and agreement between its ranks."""
