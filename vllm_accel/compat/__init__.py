"""The version check and every patch of foreign code. Each patch says why, and when it can go.

The entry point imports this package while vLLM is still being imported, so each function
imports what it patches.
"""
