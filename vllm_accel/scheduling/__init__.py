"""Our scheduler, and the policy by which it chooses each step's drafts under `method: auto`."""
