from harness import answer, connect, save, step

save(
    "shapes.py",
    "class Box:\n    def __init__(self, side): self.side = side\ndef area(box): return box.side ** 2",
)
import shapes

client = connect()
step()
boxes = client.scatter([shapes.Box(side) for side in (1, 2, 3)])
step()
answer(client.gather(client.map(shapes.area, boxes)))
step()
answer([box.side for box in client.gather(boxes)])
