import importlib

from harness import answer, connect, save, step

SOURCE = """
    class Gain:
        def __init__(self, factor): self.factor = factor
        def __call__(self, x): return x * self.factor + {}
        def twice(self, x): return self(self(x))
"""
save("models.py", SOURCE.format(0))
import models

client = connect()
old = [client.submit(models.Gain(2), 5), client.submit(models.Gain(2).twice, 5)]
answer(client.gather(old))
step()
save("models.py", SOURCE.format(1))
importlib.reload(models)
new = [client.submit(models.Gain(2), 5), client.submit(models.Gain(2).twice, 5)]
step()
answer(client.gather([old, new]))
