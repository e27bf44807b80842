"""Draft trees: several guesses at each position, which the target verifies in one pass.

The scheduler still sees a chain of `draft_depth` drafts. A tree's node i takes the cache slot
of position base + i, and has position base + its depth. After verification the accepted path is
moved to where a chain would have put it, so nothing later knows that there was a tree.
"""
