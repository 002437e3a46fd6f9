import os

from harness import answer, connect, step


def set_mode(mode):
    os.environ["MODE"] = mode


def derive():
    os.environ["LABEL"] = os.environ["MODE"].upper()


def read(_):
    return os.environ["MODE"], os.environ["LABEL"]


client = connect()
client.run(set_mode, "fast")
step()
client.run(set_mode, "exact")
client.run(derive)
step()
client.run(set_mode, "fast")
step()
answer(client.gather(client.map(read, range(6))))
