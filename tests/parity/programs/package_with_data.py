import importlib

from harness import answer, connect, save, step

client = connect()
save("science/__init__.py", "")
save("science/factor.txt", "6")
save(
    "science/linear.py",
    """
    from pathlib import Path
    FACTOR = int(Path(__file__).with_name("factor.txt").read_text())
    def scaled(x): return x * FACTOR
    """,
)
from science import linear

held = client.submit(linear.scaled, 7)
answer(held.result())
step()
save("science/factor.txt", "7")
importlib.reload(linear)
answer(client.submit(linear.scaled, 7).result())
step()
save("science/square.py", "from .linear import scaled\ndef squared(x): return scaled(x) ** 2")
from science import square

answer(client.submit(square.squared, held).result())
