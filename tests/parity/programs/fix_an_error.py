import importlib

from harness import answer, connect, save, step

client = connect()
save("mylib.py", "def share(x): return 12 // x")
import mylib

broken = client.map(mylib.share, [0, 3])
answer([repr(future.exception()) for future in broken])
step()
save("mylib.py", "def share(x): return 12 // x if x else 0")
importlib.reload(mylib)
fixed = client.map(mylib.share, [0, 3])
step()
answer(client.gather(fixed))
