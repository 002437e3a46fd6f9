import importlib

from harness import answer, connect, save, step

save("state.py", "TABLE = {}\ndef load(n): TABLE.update({i: i * n for i in range(4)})")
save("lookup.py", "import state\ndef get(i): return state.TABLE[i]")
import lookup
import state

client = connect()
client.run(state.load, 5)
answer(client.gather(client.map(lookup.get, range(4))))
step()
save("lookup.py", "import state\ndef get(i): return -state.TABLE[i]")
importlib.reload(lookup)
step()
answer(client.gather(client.map(lookup.get, range(4))))
