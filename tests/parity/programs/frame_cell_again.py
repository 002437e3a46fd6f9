import importlib

import dask
import dask.dataframe as dd
import pandas as pd
from harness import answer, connect, save, step

dask.config.set({"dataframe.convert-string": False})
save("mylib.py", "def clean(part): return part.assign(v=part.v * 2)")
import mylib

client = connect()
src = dd.from_pandas(pd.DataFrame({"v": [1] * 100}), npartitions=4)
df = src.map_partitions(mylib.clean).persist()
answer(df.v.sum().compute())
step()
save("mylib.py", "def clean(part): return part.assign(v=part.v * 10)")
step()
importlib.reload(mylib)
df = src.map_partitions(mylib.clean).persist()
step()
answer(df.v.sum().compute())
