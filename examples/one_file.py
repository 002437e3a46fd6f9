# /// script
# requires-python = ">=3.10"
# dependencies = ["dask", "numpy>=2"]
#
# [tool.amldask]
# nodes = 2
# vm_size = "Standard_D2ds_v4"
# budget = "1USD"
# ///
"""Estimates pi on two serverless nodes. The header is the whole job: amldask submit examples/one_file.py"""

from pathlib import Path

import dask.array as da
from distributed import Client

if __name__ == "__main__":
    with Client():
        points = da.random.default_rng(0).random((8_000_000, 2), chunks=(1_000_000, 2))
        pi = 4 * ((points**2).sum(axis=1) < 1).mean().compute()
    Path("pi.txt").write_text(f"{pi:.2f}\n")
    print(f"Pi is about {pi:.2f}.")
