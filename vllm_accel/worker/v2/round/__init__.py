"""The round graph: a steady decoding round, replayed with almost no host work."""
