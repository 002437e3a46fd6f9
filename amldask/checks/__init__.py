"""What would stop a pool: the quick checks before a submit, and the full ones of `doctor`."""
