"""The scheduler process, with its guards and autoscaler. Commands use only `process` and `links`."""
