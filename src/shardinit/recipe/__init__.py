"""Record a constructor, and replay it on a window. Nothing here knows of ranks."""
