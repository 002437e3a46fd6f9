import importlib

import dask.array as da
import numpy as np
import xarray as xr
from harness import answer, connect, save, step

save("climate.py", "def kelvin(values): return values + 273")
import climate

client = connect()
heat = xr.DataArray(
    da.arange(240, chunks=60).reshape(12, 20),
    dims=("day", "cell"),
    coords={"month": ("day", np.arange(12) % 4)},
)
for offset in (274, 275):
    warm = xr.apply_ufunc(climate.kelvin, heat, dask="parallelized", output_dtypes=[int]).persist()
    blocks = heat.map_blocks(climate.kelvin).persist()
    answer([warm.mean("day").sum().compute().item(), blocks.max().compute().item()])
    step()
    save("climate.py", f"def kelvin(values): return values + {offset}")
    importlib.reload(climate)
answer(warm.sum().compute().item())
