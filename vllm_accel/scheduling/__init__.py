"""The depth policy of `method: auto`, and the scheduler that applies it."""
