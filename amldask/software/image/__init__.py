"""The image that Azure ML builds or pulls, and the versions that nodes must have."""
