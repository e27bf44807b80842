"""Eagle and MTP speculators."""
