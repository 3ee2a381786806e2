"""Shard a model from a config. Nothing here touches a value."""
