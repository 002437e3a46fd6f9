from harness import answer, connect, save, step

save("heavy.py", "def work(x): return x * 11")
save("light.py", "def start(x):\n    import heavy\n    return heavy.work(x)")
import light

client = connect()
step()
answer(client.submit(light.start, 2).result())
step()
answer(client.submit(light.start, 3).result())
