"""The task that ends things."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from amldask.cli.command import ALL, JSON, Failure, Flag, command, timeout_seconds
from amldask.cli.output import confirm, name_backend, print_json, say, show
from amldask.errors import AmlDaskError
from amldask.model.words import count
from amldask.settings import Settings, Workspace

if TYPE_CHECKING:
    from amldask.session.lookup import Lookup
    from amldask.session.session import Session


@command(
    settings=("session", "owner"),
    flags={
        "pool": Flag("End only this pool, after moving its data to the others."),
        "all": ALL,
        "orphans": Flag("End anyone's pools whose scheduler is known to be gone, after asking.", switch=True),
        "yes": Flag("With --orphans, do not ask.", switch=True),
        "keep_scheduler": Flag("End the pools and leave the scheduler up.", switch=True),
        "timeout": Flag("How long it may take, waiting for the jobs to be final included (default: 10m)."),
        "no_wait": Flag("Return once the cancels are accepted.", switch=True),
        "json": JSON,
    },
    urgent=True,
)
def down(
    settings: Settings, pool: str | None, all: bool, orphans: bool, yes: bool, json: bool, **how: Any
) -> None:
    """Retire the workers, cancel the jobs, wait until they are final and stop the scheduler."""
    from amldask.session import stop
    from amldask.session.lookup import Lookup, only
    from amldask.session.session import SHORT
    from amldask.store import kept

    lookup, outcome, wait = Lookup(settings, creating=False), stop.Outcome(), not how["no_wait"]
    seconds = timeout_seconds(how["timeout"], stop.TIMEOUT) or math.inf
    sessions = _orphans(lookup, yes) if orphans else []
    lookup.limit(deadline := stop.after(seconds))

    believed_live: list[str] = []

    def result() -> dict[str, list[str]]:
        return {"ended": outcome.ended, "remaining": list(outcome.remaining)}

    def workspace() -> Workspace | None:
        return sessions[0].backend.workspace if len(sessions) == 1 else lookup.workspace

    def end(chosen: list[Session], discard: bool = True) -> None:
        believed_live.extend(job.name for session in chosen for job in session.live if not pool)
        for session in chosen if pool else ():
            with session.lock(min(seconds, 60)):
                session.reload()
                outcome.add(stop.end_pool(session, str(pool), say, deadline, wait=wait))
        if not pool:
            outcome.add(stop.down_all(chosen, say, deadline, how["keep_scheduler"], wait, discard))

    try:
        if named := settings.session and not all and not orphans:
            sessions = [lookup.named(str(settings.session))]
        elif not orphans:
            # Those that this machine knows to be live need no listing, which may be long or fail.
            sessions = lookup.running() + lookup.joined()
            sessions = sessions if all or len(sessions) == 1 else []
            if not all:
                only(lookup.running(), " or take all with --all")
        if is_known := bool(sessions):
            name_backend(workspace())
        end(sessions)
        if not (named or orphans or (pool and sessions and not all)):
            done = {(each.name, each.owner) for each in sessions}
            live, over = lookup.mine(SHORT, but=done)
            if sessions and not all:
                stale = [each for each in live if each.scheduler == "gone"]
                for other in [each for each in live if each not in stale]:
                    say(f"Session {other.name} is live too. `amldask down --session {other.name}` ends it.")
                live = stale
            elif not all:
                only(live, " or take all with --all")
            others = live + ([] if pool else over + _keeping(lookup, sessions + live + over, all))
            # Unless it is named, a session's results go only if no other session can be meant.
            meant = sessions or live or [other for other in others if kept.holds_anything(other.name)]
            discarded = [other for other in others if all or [other] == meant]
            end(discarded)
            end([other for other in live + over * (not pool) if other not in discarded], discard=False)
            sessions += live
            for stays in (
                []
                if pool
                else filter(
                    None, (stop.what_stays(stored.session) for stored in lookup.records() if stored.ended)
                )
            ):
                say(stays)
        if named and not pool and not (outcome.ended or outcome.remaining or outcome.problems):
            lookup.explain_unknown(sessions[0], say, by_tag=True)
    except KeyboardInterrupt:
        say("\nInterrupted: jobs may still bill. Run `amldask down` again.")
        raise
    except AmlDaskError as error:
        raise Failure(str(error), result()) from None
    outcome.problems += [how["mistake"]] if "mistake" in how else []
    if lookup.error:
        outcome.problems.append(f"Whether you have other sessions is unknown. {lookup.error}")
    if not is_known:
        name_backend(workspace())
    complaint = outcome.complaint(wait)
    for name in () if json else outcome.ended:
        show(f"Job {name} has ended.")
    for session in sessions:
        if line := session.closing_line((lambda job: job.is_in(str(pool))) if pool else None):
            say(line)
    if complaint:
        raise Failure(complaint, result(), workspace())
    if json:
        print_json(workspace(), result())
    elif outcome.remaining:
        show(f"Asked {count(len(outcome.remaining), 'job')} to end; `amldask status` shows when they have.")
    elif not outcome.ended:
        stopped = [each.name for each in sessions if each.record and not pool and not how["keep_scheduler"]]
        nothing = "Its jobs had ended already." if believed_live else "There was no job to end."
        show(nothing + "".join(f" Session {name} has ended." for name in stopped))


def _keeping(lookup: Lookup, but: list[Session], with_datasets: bool) -> list[Session]:
    """Sessions that have ended and still keep results."""
    from amldask.store import datasets, kept

    names = {stored.session: stored for stored in lookup.records() if stored.ended}
    for session in but:
        names.pop(session.name, None)
    return [
        lookup.of_record(stored)
        for name, stored in names.items()
        if kept.holds_anything(name) and (with_datasets or not datasets.paths(name))
    ]


def _orphans(lookup: Lookup, yes: bool) -> list[Session]:
    from amldask.session.session import SHORT

    found = []
    for session in lookup.everyones(SHORT):
        if lookup.settings.session not in (None, session.name) or not session.live:
            continue
        title = f"{session.name} of {session.owner}"
        if session.scheduler == "gone" and all(job.scheduler and session.serves(job) for job in session.live):
            found.append(session)
            say(f"Session {title}: {count(sum(job.nodes for job in session.live), 'node')}, no scheduler.")
        elif session.scheduler != "up":
            say(f"Leaving session {title}, whose scheduler may be up. {session.scheduler_error or ''}")
    if found:
        confirm(f"End {count(len(found), 'session')}?", yes)
    return found
