"""Our options, and everything that reads or checks a command line before weights load."""
