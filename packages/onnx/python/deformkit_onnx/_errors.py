class ModelError(ValueError):
    """A model that cannot be read, rewritten, written or timed. The message is one line."""
