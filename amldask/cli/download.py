"""`amldask download`."""

from __future__ import annotations

from amldask.cli.command import JSON, Failure, Flag, command
from amldask.cli.output import print_json, say, show
from amldask.settings import Settings


@command(
    settings=("session", "owner"),
    flags={"output": Flag("The folder to fill (default: amldask-results/SESSION)."), "json": JSON},
)
def download(settings: Settings, output: str | None, json: bool) -> None:
    """Bring the files of an ended standalone job: your latest, or a session's. Rerun it to continue."""
    from amldask.session import stop
    from amldask.session.lookup import Lookup
    from amldask.standalone.download import Download, find_job

    lookup = Lookup(settings, creating=False)
    backend, job = find_job(lookup, say)
    result: dict[str, object] = {"session": job.session, "output": None, "files": []}
    summary = f"Job {job.name} ran on this machine, so its files are in the folder that it was submitted in."
    if backend:
        outcome = Download(backend, job, say).run(output)
        result |= {"output": str(outcome.folder), "files": outcome.files}
        summary = outcome.summary
        if not outcome.is_listed:
            say(
                f"Job {job.name} left no list of its files, as when it is cancelled or its first node is "
                "lost. Storage has only what had reached it of outputs/."
            )
        if outcome.complaint:
            raise Failure(outcome.complaint, result, backend.workspace)
    session = lookup.named(job.session)
    if session.record and not session.record.ended:  # Nobody waited for it.
        session.observe()
        stop.close_finished([session])
    if json:
        print_json(backend.workspace if backend else None, result)
    else:
        show(summary)
