from harness import answer, connect, step

RATE = 2


class Loan:
    def __init__(self, amount):
        self.amount = amount

    def interest(self):
        return self.amount * RATE


client = connect()
loans = client.gather(client.map(Loan, [1, 2]))
answer(client.gather(client.map(Loan.interest, loans)))
step()
RATE = 10
answer([loan.interest() for loan in loans])
step()
answer(client.gather(client.map(Loan.interest, loans)))
