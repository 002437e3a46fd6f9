"""One job that holds a cluster and its script: `submit`, `render --standalone` and `download`."""
