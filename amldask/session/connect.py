"""A Dask client for a live session."""

from __future__ import annotations

import os
from typing import Any

from distributed import Client

from amldask.control import tls
from amldask.errors import AmlDaskError
from amldask.session import RUN_VARIABLE, status
from amldask.session.client import SessionClient
from amldask.session.lookup import Lookup, only
from amldask.session.session import Session
from amldask.settings import Settings, load_settings


def connect(session: str | None = None, **options: Any) -> Client:
    """A Client for the named session; without a name, for that of `amldask run` or your only live one.

    The nodes run your own modules as this process has loaded them. Other keywords go to `distributed.Client`.
    """
    if in_run := session is None and os.environ.get(RUN_VARIABLE):
        settings = Settings.model_construct(session=in_run)  # The run's flags may have overridden the rest.
    else:
        settings = load_settings(session=session)
    found = live_session(Lookup(settings, creating=False))
    found.client.about()  # It raises for a scheduler of another version.
    address = found.client.shown_address if options.get("security") is False else found.client.address
    client = SessionClient(address, **{"security": tls.security(found.client.key), **options})
    client._link = status.links(found)["dashboard"]
    client._session = found
    client._is_runs_session = bool(in_run)
    return client


def live_session(lookup: Lookup) -> Session:
    """Azure is asked only when no scheduler on this machine fits."""
    name, running = lookup.settings.session, lookup.running()
    session = lookup.named(name) if name else only(running, " or connect(NAME)")
    if session and session.process:
        return session
    if session:
        session.observe()
    session = session or only(lookup.mine(status.TIMEOUT)[0], " or connect(NAME)")
    if session and session.scheduler == "up":
        return session
    if session and not session.record and not session.error:
        lookup.explain_unknown(
            session, lambda _: None, by_tag=False
        )  # It raises if the session is another's.
    why = f"Session {session.name} has no live scheduler." if session else "You have no live session."
    others = f" Live here: {', '.join(each.name for each in running)}." if running else ""
    problem = (session and session.scheduler_error) or why
    fix = "Start one with `amldask pool-up` or AMLCluster()."
    if session and session.record and session.record.settings:
        fix = f"`amldask scheduler-up --session {session.name}` resumes it, with its limits and its spend."
    raise AmlDaskError(f"{problem}{others} {fix}")
