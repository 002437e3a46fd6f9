import importlib

from harness import answer, connect, save, step

client = connect()
SOURCE = "import time\ndef slow(x):\n    time.sleep(0.2)\n    return x * {}"
save("mylib.py", SOURCE.format(2))
import mylib

step()
before = client.map(mylib.slow, range(6))
total = client.submit(sum, before)
save("mylib.py", SOURCE.format(3))
importlib.reload(mylib)
after = client.map(mylib.slow, range(6))
step()
answer(client.gather([before, total, after]))
