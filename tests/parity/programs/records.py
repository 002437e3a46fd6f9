from harness import answer, connect, save, step

save(
    "shapes.py",
    """
    import dataclasses, enum
    class Kind(enum.Enum):
        A = 1
        B = 2
    @dataclasses.dataclass
    class Rec:
        number: int
        kind: Kind
    def make(number): return Rec(number, Kind.A)
    def counts(records):
        return sum(r.kind == Kind.A for r in records), sum(isinstance(r, Rec) for r in records)
    """,
)
import shapes

client = connect()
held = client.map(shapes.make, range(10))
for _ in range(3):
    answer(client.submit(shapes.counts, held, pure=False).result())
    step()
answer(shapes.counts(client.gather(held)))
