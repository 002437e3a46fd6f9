import dask.dataframe as dd
import pandas as pd
from harness import answer, connect, save, step

save("stats.py", "def spread(values): return values.max() - values.min()")
import stats

client = connect()
rows = pd.DataFrame({"key": [n * 7 % 5 for n in range(60)], "v": range(60)})
frame = dd.from_pandas(rows, npartitions=4).shuffle("key").persist()
client.publish_dataset(frame=frame)
del frame
step()
frame = client.get_dataset("frame")
answer(frame.groupby("key").v.apply(stats.spread, meta=("v", int)).compute().sort_index().tolist())
step()
answer(frame.merge(frame, on="key").v_x.sum().compute())
