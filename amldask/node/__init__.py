"""Everything that runs on a node. It imports only the standard library and Dask."""
