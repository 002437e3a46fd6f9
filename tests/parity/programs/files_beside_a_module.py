import glob

from harness import answer, connect, save, step

save("tables/a.txt", "1")
save(
    "reader.py",
    """
    import glob, os
    def total():
        folder = os.path.join(os.path.dirname(__file__), "tables")
        return sum(int(open(path).read()) for path in glob.glob(folder + "/*.txt"))
    """,
)
import reader

client = connect()
step()
answer(client.submit(reader.total).result())
save("tables/b.txt", "2")
step()
answer(client.submit(lambda: sorted(glob.glob("tables/*"))).result())
answer(client.submit(reader.total, pure=False).result())
