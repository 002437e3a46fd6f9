"""The tasks that add up what was spent, and the one that holds a workspace to its ceilings."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from amldask.cli.command import JSON, Failure, Flag, command
from amldask.cli.output import confirm, print_json, print_table, say, show
from amldask.errors import AmlDaskError
from amldask.model.words import amount, count
from amldask.settings import Settings, resolve_workspace
from amldask.settings.tags import LIFETIME_TAG, NODES_TAG

if TYPE_CHECKING:
    from amldask.backends.azure.backend import AzureBackend


def _azure(settings: Settings, task: str) -> AzureBackend:
    from amldask.backends.azure.backend import AzureBackend

    if (workspace := resolve_workspace(settings)) is None:
        raise AmlDaskError(
            f"`{task}` reads the jobs of an Azure ML workspace, and the backend is local. Name one with "
            "--subscription, --resource-group and --workspace."
        )
    return AzureBackend(workspace, settings.credential)


@command(
    flags={
        "since": Flag("The first day to count, as YYYY-MM-DD in UTC (default: the first job's)."),
        "until": Flag("The last day to count (default: today)."),
        "by": Flag("A row for each user, pool, session or tag:KEY (default: user)."),
        "csv": Flag("Print the rows as CSV.", switch=True),
        "json": JSON,
    }
)
def usage(
    settings: Settings, since: str | None, until: str | None, by: str | None, csv: bool, json: bool
) -> None:
    """Add up the node-hours and cost of everyone's Dask jobs in the workspace, except pipelines' steps."""
    from amldask.accounts.usage import Period, add_up, as_csv, grouping
    from amldask.backends.azure import history

    if csv and json:
        raise AmlDaskError("Give --csv or --json, not both.")
    period, key_of = Period.of(since, until), grouping(by := "user" if by is None else by)
    azure = _azure(settings, "usage")
    result = add_up(history.entries(azure.arm), key_of, history.Prices(azure.arm).of, period, time.time())
    if json:
        return print_json(azure.workspace, {"by": by, "since": since, "until": until, **result})

    def cells(row: dict[str, Any]) -> list[str]:
        cost, owners = row["cost"], row.get("owners", [])
        money = f"{amount(cost['amount'])} {cost['currency']}" if cost else "unknown"
        shown = ", ".join(owners[:3]) + f" and {len(owners) - 3} more" * (len(owners) > 3)
        return [row["key"], shown, f"{row['jobs']:,}", amount(row["node_hours"]), money]

    if csv:
        print(as_csv(result["rows"]), end="", flush=True)
    elif result["rows"]:
        headings = (by[4:] if by.startswith("tag:") else by.title(), "Owners", "Jobs", "Node-hours", "Cost")
        print_table(headings, map(cells, [*result["rows"], {"key": "Total", **result["total"]}]))
    else:
        show("No Dask job ran in that period.")
    for note in result["notes"]:
        say(f"Note: {note}")
    return None


@command(
    flags={
        "what_if": Flag("Show the plan and end nothing.", switch=True),
        "yes": Flag("Do not ask before ending the jobs.", switch=True),
        "json": JSON,
    }
)
def reap(settings: Settings, what_if: bool, yes: bool, json: bool) -> None:
    """End anyone's Dask jobs that break the ceilings in the workspace's tags, except pipelines' steps."""
    from amldask.accounts.reap import choose
    from amldask.backends.azure import history
    from amldask.jobs import actions, ceilings
    from amldask.model.job import Job
    from amldask.session import stop

    azure, tell = _azure(settings, "reap"), say if json else show
    team = ceilings.read(azure)
    if not (is_set := team.nodes or team.lifetime):
        tell(f"The workspace has no ceiling. Set the tag {NODES_TAG} or {LIFETIME_TAG}.")
    breaches, excess = choose(history.entries(azure.arm) if is_set else (), team, time.time())
    for each in excess:
        say(
            f"Warning: the application {each.creator}, with the owner label {each.owner or '(none)'}, is "
            f"{count(each.nodes, 'node')} above {NODES_TAG}. It may stand for several people, so "
            "none of its jobs is ended for that."
        )
    plan = [
        {"name": job.name, "creator": job.creator, "owner": job.label("dask_owner")}
        | {"session": job.label("dask_session"), "nodes": job.nodes, "reason": reason}
        for job, reason in breaches
    ]
    jobs = [Job(name=job.name, session=job.label("dask_session"), submitted=0) for job, _ in breaches]
    result = {"ended": [], "remaining": [job.name for job in jobs], "plan": plan}
    result["excess"] = [each._asdict() for each in excess]
    if plan:
        headings = ("Job", "Creator", "Owner", "Session", "Nodes", "Why it is to end")
        print_table(headings, (list(row.values()) for row in plan), to_stderr=json or not what_if)
    elif is_set:
        tell("There is no job to end.")
    if jobs and not what_if:
        try:
            confirm(f"End {count(len(jobs), 'job')}? The results on their nodes are lost.", yes)
        except AmlDaskError as error:
            raise Failure(str(error), result, azure.workspace) from None
        outcome = actions.end(azure, jobs, stop.after(stop.TIMEOUT))
        result |= {"ended": outcome.ended, "remaining": list(outcome.remaining)}
        for name in outcome.ended:
            tell(f"Job {name} has ended.")
        if complaint := outcome.complaint(again="reap"):
            raise Failure(complaint, result, azure.workspace)
    if json:
        print_json(azure.workspace, result)
