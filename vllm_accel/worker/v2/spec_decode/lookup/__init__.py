"""Drafts copied from earlier in the same request, where they beat the drafter's."""
