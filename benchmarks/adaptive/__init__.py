"""The scaling policy against a fixed pool, Dask's `Adaptive` and an oracle, in simulated time."""
