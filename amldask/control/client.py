"""Talks to a scheduler, ours or a plain `dask scheduler`, from any thread and without being its client."""

from __future__ import annotations

import asyncio
import re
import socket
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from amldask.control import plain, tls
from amldask.control.ports import host_and_port, plain_address, probe
from amldask.errors import AmlDaskError, SchedulerError
from amldask.model.protocol import (
    PROTOCOL,
    About,
    Change,
    Drain,
    Reply,
    Snapshot,
)
from amldask.model.wishes import Wish
from amldask.node.messages import NO_KEY

#: Seconds for an answer that takes a healthy scheduler no time.
TIMEOUT = 15.0
ANOTHER = "another scheduler has its address"


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """A loop of our own, since a notebook's is already running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="amldask-control", daemon=True).start()
    return loop


class SchedulerClient:
    def __init__(self, address: str, scheduler_id: str | None = None, key: Path | None = None) -> None:
        self.address, self.id = address, scheduler_id
        self.key = key if address.startswith("tls://") else None
        self._identity: dict[str, Any] = {}

    @property
    def host(self) -> str:
        return host_and_port(self.address)[0]

    @property
    def shown_address(self) -> str:
        return plain_address(self.address)

    def read_key(self) -> str | None:
        try:
            return self.key.read_text() if self.key else None
        except OSError:
            raise self._silent("its TLS key is not on this machine") from None

    def has_key(self) -> bool:
        """Whether the scheduler that answered has one, whether or not this client does."""
        return str((self._identity or self.ask(""))["address"]).startswith("tls://")

    def ask(
        self,
        operation: str | Callable[[Any], Awaitable[Any]],
        seconds: float | None = TIMEOUT,
        /,
        **arguments: Any,
    ) -> Any:
        """Each connection first checks who answers, so nothing is ever asked of a later scheduler.

        An operation is the name of a handler, or a coroutine function that gets the connection.
        """
        from distributed.core import rpc  # Here, so that no import holds up the loop.

        if self.address.startswith("tls://") and not (self.key and tls.is_whole(self.key)):
            refused = asyncio.run_coroutine_threadsafe(probe(self.address, 3), _loop()).result() == "refused"
            if not refused and tls.is_another(self.address, self.id, 3):
                raise self._silent(ANOTHER, gone=True)
            problem = "nothing listens there" if refused else "its TLS key is damaged or not on this machine"
            raise self._silent(problem, gone=refused)

        async def exchange() -> Any:
            options = tls.security(self.key).get_connection_args("client")
            async with rpc(self.address, connection_args=options, timeout=seconds or 60) as scheduler:
                identity = await scheduler.identity(n_workers=0)
                if identity.get("type") != "Scheduler":
                    raise self._silent(f"a Dask {identity.get('type')} answers there")
                if self.id not in (None, identity["id"]):
                    raise self._silent(ANOTHER, gone=True)
                self.id, self._identity = identity["id"], identity
                if callable(operation):
                    return await operation(scheduler)
                return await getattr(scheduler, operation)(**arguments) if operation else identity

        future = asyncio.run_coroutine_threadsafe(self._bounded(exchange(), seconds), _loop())
        try:
            return future.result()
        finally:
            future.cancel()

    async def _bounded(self, exchange: Any, seconds: float | None) -> Any:
        task = asyncio.ensure_future(asyncio.wait_for(exchange, seconds))
        try:
            # Dask would retry a refused connection until its time is up.
            done, _ = await asyncio.wait([task], timeout=0.2)
            if not done and await probe(self.address, 1) == "refused":
                raise self._silent("nothing listens there", gone=True)
            return await task
        except AmlDaskError:
            raise
        except asyncio.TimeoutError:
            raise self._silent(f"no answer in {seconds or 60:.0f} s") from None
        except Exception as error:
            gone = await probe(self.address, 1) == "refused"
            if not gone and await asyncio.to_thread(tls.is_another, self.address, self.id, 3):
                raise self._silent(ANOTHER, gone=True) from None
            if NO_KEY in str(error):
                raise SchedulerError(f"The scheduler at {self.address} refused. {error}") from None
            raise self._silent(f"{type(error).__name__}: {error}"[:300], gone) from error
        finally:
            task.cancel()

    def listening(self) -> bool:
        with suppress(OSError), socket.create_connection(host_and_port(self.address), 3):
            return True
        return False

    def _silent(self, problem: str, gone: bool = False) -> SchedulerError:
        whose = " of this session" if self.id else ""
        return SchedulerError(f"No scheduler{whose} answers at {self.shown_address}: {problem}.", gone)

    def _foreign(self, what: str) -> SchedulerError:
        return SchedulerError(
            f"The scheduler at {self.address} is of another version of amldask: {what}. Use the version "
            "that started it, or end it with `amldask down`."
        )

    def about(self, seconds: float = TIMEOUT) -> About | None:
        """None for a plain scheduler. It raises for one whose messages would be misread."""
        found = (self._identity or self.ask("", seconds)).get("amldask")
        try:
            about = None if found is None else About.model_validate(found)
        except ValidationError:
            raise self._foreign("what it says of itself cannot be read") from None
        if about and about.protocol != PROTOCOL:
            raise self._foreign(f"it speaks protocol {about.protocol}, and this one {PROTOCOL}")
        return about

    def versions(self) -> tuple[str, dict[str, str]]:
        """Its minor version of Python, and of the packages that nodes should match, those that it has."""
        if about := self.about():
            return about.python, dict(self.ask("amldask_versions"))
        packages = self.ask("versions", 60)["packages"]
        python = ".".join(packages.pop("python").split(".")[:2])
        return python, {name: re.sub(r"\+.*", "", version) for name, version in packages.items() if version}

    def snapshot(self, seconds: float = TIMEOUT) -> Snapshot:
        if self.about(seconds) is None:
            return plain.snapshot(self, seconds)
        try:
            return Snapshot.model_validate_json(self.ask("amldask_snapshot", seconds))
        except (ValidationError, KeyError, TypeError):
            raise self._foreign("its snapshot cannot be read") from None

    def change(self, change: Change, seconds: float = TIMEOUT) -> Reply:
        """A plain scheduler keeps nothing."""
        if self.about(seconds) is None:
            return Reply()
        return Reply.model_validate_json(self.ask("amldask_change", seconds, change=change.model_dump_json()))

    def wish(self, wish: Wish, seconds: float = TIMEOUT) -> Reply:
        """Only for the session's own scheduler."""
        return Reply.model_validate_json(self.ask("amldask_wish", seconds, wish=wish.model_dump_json()))

    def drain(self, drain: Drain) -> Reply:
        longer = None if drain.timeout is None else drain.timeout + 5
        if self.about() is None:
            return plain.drain(self, drain, longer)
        return Reply.model_validate_json(self.ask("amldask_drain", longer, drain=drain.model_dump_json()))

    def unreachable(self, jobs: Sequence[str]) -> str | None:
        """Has a plain scheduler dial these jobs' workers, as ours does by itself."""
        return None if self.about() else plain.unreachable(self, jobs)

    def modules(self) -> dict[str, str]:
        """The modules that clients have sent, each with its import folder."""
        return {name: about["root"] for name, about in self.ask("amldask_modules").items()}
