"""The target's decode pass in the backend's own kernels, where it agrees and is faster."""


class NotCovered(Exception):
    """The fused pass cannot stand in for this model's. The message says why."""
