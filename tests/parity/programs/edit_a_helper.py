import importlib

from harness import answer, connect, save, step

save("rates.py", "RATE = 1")
save("model.py", "import rates\ndef price(x): return x * rates.RATE")
import model
import rates

client = connect()
held = []
for rate in (2, 3):
    held.append(client.map(model.price, range(4)))
    answer(client.gather(held))
    step()
    save("rates.py", f"RATE = {rate}")
    importlib.reload(rates)
answer(client.gather([*held, client.map(model.price, range(4))]))
