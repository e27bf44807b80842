"""The fast path: a whole decode step, replayed from graphs with no host work between them."""
