"""A table of the tokens that the model likeliest says after each token.

With no drafter, it drafts where lookup has no match, and gives trees their branches. It comes from
the model alone, and no request writes to it, so no reply's speed tells of another's text.
"""
