import dask.array as da
from harness import answer, connect, step

client = connect()
noise = da.random.default_rng(7).integers(0, 100, (40, 40), chunks=10).persist()
step()
product = (noise @ noise.T).persist()
step()
answer([noise.sum().compute(), product.trace().compute()])
