"""Hands code to a scheduler, ours or a plain one, which gives it to its workers, present and later."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from amldask.control.client import SchedulerClient
from amldask.errors import AmlDaskError
from amldask.model.protocol import WORK_TIME, CodeReply, CodeRequest

#: Seconds for a change of code. Each of its steps has a shorter limit in the scheduler.
CODE_TIME = 3600.0


def send(client: SchedulerClient, request: CodeRequest, say: Callable[[str], None]) -> CodeReply:
    if client.about() is None:
        from amldask.software.sync import plain_code  # It imports Dask.

        client.ask(partial(plain_code.send, bundles=request["bundles"]), CODE_TIME)
        return CodeReply()
    request = {**request, "work_time": WORK_TIME}
    reply: CodeReply = client.ask("amldask_code", CODE_TIME, request={**request, "probe": True})
    if reply.get("waits"):
        say(reply["waits"])
        reply = client.ask("amldask_code", CODE_TIME, request=request)
    if reply.get("refusal"):
        raise AmlDaskError(reply["refusal"])
    for note in reply.get("notes", ()):
        say(note)
    return reply
