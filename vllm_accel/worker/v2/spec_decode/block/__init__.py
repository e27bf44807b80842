"""DFlash and DSpark, which draft a whole block of tokens in one pass."""
