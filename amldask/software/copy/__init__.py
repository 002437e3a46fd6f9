"""`environment: here`: a copy of the caller's environment."""
