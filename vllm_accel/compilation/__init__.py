"""Which graphs to capture, and how they are captured and replayed."""
