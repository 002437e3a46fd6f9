import os

import dask.dataframe as dd
import pandas as pd
from harness import answer, connect, step

os.mkdir("data")
for year in (1, 2):
    pd.DataFrame({"year": year, "rain": range(50)}).to_csv(f"data/{year}.csv", index=False)
client = connect()
step()
table = dd.read_csv("data/*.csv").persist()
answer(table.rain.sum().compute())
step()
table.to_parquet("out/table")
answer(len(pd.read_parquet("out/table")))
step()
answer(dd.read_parquet("out/table").groupby("year").rain.sum().compute().tolist())
