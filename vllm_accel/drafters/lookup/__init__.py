"""Drafts copied from earlier text: where they beat the drafter's, or with no drafter."""
