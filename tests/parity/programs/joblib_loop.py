import importlib

import joblib
from harness import answer, connect, joblib_backend, save, step

save("mylib.py", "def score(n): return n * n")
import mylib

client = connect()
for power in (3, 4):
    step()
    with joblib_backend():
        answer(joblib.Parallel()(joblib.delayed(mylib.score)(n) for n in range(6)))
    save("mylib.py", f"def score(n): return n ** {power}")
    importlib.reload(mylib)
