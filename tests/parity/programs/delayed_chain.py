import importlib

import dask
from harness import answer, connect, save, step, wait

save("stages.py", "def clean(x): return x + 1")
import stages

client = connect()
for version in (2, 3):
    parts = dask.persist(*[dask.delayed(stages.clean, pure=True)(number) for number in range(5)])
    wait(parts)
    step()
    answer(dask.delayed(sum, pure=True)(parts).compute())
    save("stages.py", f"def clean(x): return x + {version}")
    importlib.reload(stages)
answer([dask.compute(*parts), dask.delayed(stages.clean, pure=True)(0).compute()])
