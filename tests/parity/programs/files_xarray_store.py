import numpy as np
import xarray as xr
from harness import answer, connect, step

xr.Dataset({"t": (("x", "y"), np.ones((40, 40)))}).to_zarr("in.zarr", encoding={"t": {"chunks": (10, 40)}})
client = connect()
step()
grid = xr.open_zarr("in.zarr")
answer(grid.t.sum().compute().item())
step()
(grid * 2).to_zarr("out/t.zarr")
step()
answer(xr.open_zarr("out/t.zarr", chunks=None).t.sum().item())
