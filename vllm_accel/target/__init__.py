"""The target's decode pass in the backend's own kernels, where it agrees and is faster."""
