"""Checks an installation and a command line, without loading weights."""
