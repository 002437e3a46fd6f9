import importlib

import dask
import dask.bag as db
from harness import ALONE, answer, connect, save, step

if ALONE:
    dask.config.set(scheduler="synchronous")  # A bag would start processes.
save("words.py", "def stem(word): return word[:2]")
import words

client = connect()
text = db.from_sequence(["rain", "rail", "ran", "snow", "snout", "sun"] * 3, npartitions=3).persist()
counts = text.map(words.stem).frequencies().persist()
answer(sorted(counts.compute()))
step()
save("words.py", "def stem(word): return word[:3]")
importlib.reload(words)
counts = text.map(words.stem).frequencies().persist()
step()
answer(sorted(counts.compute()))
