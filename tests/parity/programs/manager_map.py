import importlib

from harness import answer, connect, manager, save, step

SOURCE = "def table(): return [3, 5, 7]\ndef evaluate(i, table): return table[i] * {}"
save("trials.py", SOURCE.format(1))
import trials

with manager(connect()) as trial:
    for factor in (2, 3):
        trial.register(trials.table)
        step()
        answer(trial.map(trials.evaluate, range(3), using=[trials.table]))
        save("trials.py", SOURCE.format(factor))
        importlib.reload(trials)
