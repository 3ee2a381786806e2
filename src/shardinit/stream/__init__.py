"""The definition of every random value, without torch."""
