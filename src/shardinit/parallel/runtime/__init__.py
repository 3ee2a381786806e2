"""What runs at every step."""
