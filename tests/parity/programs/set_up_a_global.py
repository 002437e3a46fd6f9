from harness import answer, connect, save, step

save("mylib.py", "SCALE = 1\ndef set_scale(n):\n    global SCALE\n    SCALE = n\ndef f(x): return x * SCALE")
import mylib

client = connect()
step()
answer(set(client.run(mylib.set_scale, 10).values()) == {None})
step()
answer(client.gather(client.map(mylib.f, range(8))))
step()
answer(client.gather(client.map(mylib.f, range(8, 16))))
