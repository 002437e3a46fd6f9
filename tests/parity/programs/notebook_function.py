import importlib

from harness import answer, connect, save, step

client = connect()
save("units.py", "def metres(feet): return feet * 3")
import units


def height(feet):
    return units.metres(feet) + 1


old = client.submit(height, 10)
answer(old.result())
step()
save("units.py", "def metres(feet): return feet * 4")
importlib.reload(units)
answer(client.submit(height, 10).result())
step()


def height(feet):
    return units.metres(feet) + 2


answer(client.gather([old, client.submit(height, 10)]))
