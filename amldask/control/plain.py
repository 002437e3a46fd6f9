"""Our requests, in the terms of a plain `dask scheduler`. Its workers say which job they come from."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Protocol

from amldask.control.ports import blocked_flow
from amldask.errors import SchedulerError
from amldask.model.protocol import Drain, Reply, Snapshot, Workers
from amldask.node.messages import Origin


class Asker(Protocol):
    def ask(self, operation: str, seconds: float | None = ..., /, **arguments: Any) -> Any:
        """The scheduler's reply from the handler of that name."""


def snapshot(client: Asker, seconds: float) -> Snapshot:
    every = client.ask("identity", seconds, n_workers=-1)["workers"]
    origins: dict[str, list[Origin]] = {}
    for origin in filter(None, (worker.get("amldask") for worker in every.values())):
        origins.setdefault(origin["job"], []).append(origin)
    workers = {
        job: Workers(
            count=len(found),
            nodes=len({origin["rank"] for origin in found}),
            processes=found[0]["processes"],
            ready=len(found) >= found[0]["nodes"] * found[0]["processes"],
        )
        for job, found in origins.items()
    }
    starved = not every and bool(client.ask("adaptive_target", seconds))
    return Snapshot(workers=workers, worker_count=len(every), starved=starved)


def unreachable(client: Asker, jobs: Collection[str]) -> str | None:
    workers = _workers(client, jobs)
    for batch in filter(None, (workers[:1], workers[1:])):
        try:
            replies = client.ask("broadcast", 20, msg={"op": "echo"}, workers=batch, on_error="ignore")
        except SchedulerError as error:
            if error.gone:
                raise
            replies = {}
        for address in set(batch) - set(replies):
            return blocked_flow("the scheduler", "a worker", address, "no answer")
    return None


def drain(client: Asker, request: Drain, seconds: float | None) -> Reply:
    import cloudpickle

    def resume(dask_worker: Any) -> None:
        dask_worker.status = type(dask_worker.status).running

    if workers := _workers(client, request.jobs):
        # Asked to close them at once, Dask would close the empty ones even if the rest cannot go.
        moved = client.ask("retire_workers", seconds, workers=workers, remove=False)
        if len(moved) < len(workers) and not request.force:
            client.ask("broadcast", msg={"op": "run", "function": cloudpickle.dumps(resume)}, workers=workers)
            return Reply(refusal="no other worker can take the data")
        client.ask("retire_workers", seconds, workers=workers, close_workers=True)
    return Reply()


def _workers(client: Asker, jobs: Collection[str]) -> list[str]:
    every = client.ask("identity", n_workers=-1)["workers"]
    return [address for address, worker in every.items() if worker.get("amldask", {}).get("job") in jobs]
