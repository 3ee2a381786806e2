"""Choose each tensor's source, allocate it and fill it."""
