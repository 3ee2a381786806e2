"""All that is specific to another library."""
