"""Fill one window of a draw."""
