import importlib

from harness import answer, connect, save, step

client = connect()
save("mylib.py", "def f(x): return x + 1")
import mylib

first = client.submit(mylib.f, 5)
answer(first.result())
step()
save("mylib.py", "def f(x): return x + 100")
importlib.reload(mylib)
second = client.submit(mylib.f, 5)
answer(second.result())
step()
answer(client.submit(lambda a, b: [a, b], first, second).result())
