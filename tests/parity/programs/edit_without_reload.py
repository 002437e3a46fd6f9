from harness import answer, connect, save, step

save("mylib.py", "def f(x): return x + 1")
import mylib

save("mylib.py", "def f(x): return x + 2")
client = connect()
step()
answer(client.submit(mylib.f, 1).result())
save("mylib.py", "def f(x): return x + 3")
step()
answer(client.submit(mylib.f, 10).result())
