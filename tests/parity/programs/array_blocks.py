import importlib

import dask.array as da
from harness import answer, connect, save, step, wait

save("filters.py", "def smooth(block): return block * 2")
import filters

client = connect()
source = da.arange(240, chunks=40).reshape(12, 20)
old = source.map_blocks(filters.smooth).persist()
wait(old)
step()
save("filters.py", "def smooth(block): return block * 5")
importlib.reload(filters)
new = source.map_blocks(filters.smooth).persist()
step()
answer([old.sum().compute(), new.sum().compute(), new.rechunk((12, 5)).max(axis=0).compute().tolist()])
