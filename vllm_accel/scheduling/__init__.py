"""`method: auto`: the depth policy, its scheduler, and how the method is resolved."""
