"""Describes a standalone job, which holds a cluster and its script, and writes it for others to submit."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from pathlib import Path

from amldask.backends.azure.storage import shared_folder
from amldask.checks import preflight
from amldask.control import tls
from amldask.errors import AmlDaskError
from amldask.jobs import private, render
from amldask.model.job import SERVERLESS
from amldask.model.session import SchedulerRecord
from amldask.model.spec import JobSpec
from amldask.model.words import Say
from amldask.node.messages import Shared
from amldask.session import builder
from amldask.session.rendering import OFFLINE, save_private_file
from amldask.settings import Settings, set_aside
from amldask.settings.values import NODE_HOURS
from amldask.software.copy import copying
from amldask.software.copy.archive import Contents
from amldask.software.image import image
from amldask.standalone import stack
from amldask.standalone.snapshot import CodeSnapshot
from amldask.store import files

UNENCRYPTED = (
    "With `tls: off`, anyone who can reach the job's nodes, other jobs in their network included, can run "
    "code as the job's identity."
)


def chosen(settings: Settings) -> Settings:
    """Checks what the settings alone show. A --pool outranks a `vm_size` in the file."""
    if settings.max_nodes is not None or settings.min_nodes is not None:
        raise AmlDaskError("One job has a fixed size, so it takes no min_nodes or max_nodes. Give --nodes.")
    settings = settings.model_copy(update={"at_least": None})
    preflight.check_size(settings)
    preflight.check_lifetime(settings)
    given = settings.origin.given
    if "pool" in given and (given.get("vm_size") or given.get("spot")):
        raise AmlDaskError("--vm-size and --spot use serverless compute, not a cluster. Leave out --pool.")
    if "pool" in given:
        return settings.model_copy(update={"vm_size": None, "spot": False})
    return settings.model_copy(update={"pool": SERVERLESS}) if settings.serverless else settings


def within_budget(settings: Settings, weight: float, low_priority: bool) -> Settings:
    """A job of a fixed size spends at a fixed rate, so its budget is a lifetime. `weight`: a node-hour's."""
    if not settings.budget:
        return settings
    seconds = settings.budget.amount / (settings.nodes * weight) * 3600
    longest = preflight.longest_job(low_priority)
    return settings.model_copy(update={"lifetime": min(seconds, settings.lifetime or longest)})


def built(
    settings: Settings,
    session: str,
    scheduler_id: str | None,
    snapshot: CodeSnapshot,
    machines: builder.Machines,
    folders: builder.Places,
    standalone: builder.Standalone,
    say: Say,
) -> JobSpec:
    software = stack.choose(settings, snapshot, machines, say)
    if snapshot.doubt:
        say(f"Warning: {snapshot.doubt}")
    scheduler = SchedulerRecord(address="", id=scheduler_id, tls=settings.tls)
    job = builder.build(settings, session, scheduler, machines, software, folders, standalone)
    if notice := set_aside.notice(settings.env, settings.prologue, [set_aside.NO_WORKERS]):
        say(notice)
    if snapshot.left_out:
        say(f"Others can read a job's code, so these stay behind: {', '.join(snapshot.left_out[:5])}.")
    return job


def warn_of_imports(job: JobSpec, snapshot: CodeSnapshot, say: Say) -> None:
    """Under `run` the script has the caller's packages. Here it has only the image's."""
    if job.settings.environment is not None or not (lacking := snapshot.lacking(job.software.pip_lines)):
        return
    if snapshot.header.dependencies is None:
        fix = " ".join(f"--pip {name}" for name in lacking) + ", or use `environment: here`"
    else:
        fix = f"{', '.join(lacking)} to the dependencies in its header"
    say(f"Warning: the script imports what the nodes will lack. Add {fix}.")


def mounted_share(settings: Settings, snapshot: CodeSnapshot) -> builder.Places:
    """The same files as `shared_path`'s URL, for nodes that cannot sign in or were not told the account."""
    if not snapshot.mentions("shared_path") and settings.environment != image.HERE:
        return builder.Places()
    return builder.Places(shared=Shared(root="", options={}), shared_mount=shared_folder(settings.owner))


def rendered(
    settings: Settings, script: Path, arguments: list[str], output: str | None, component: bool, say: Say
) -> JobSpec:
    """Saves the code folder beside `output`, or in the working folder. It asks Azure nothing."""
    settings = chosen(settings)
    if settings.origin.given.get("scheduler"):
        raise AmlDaskError("A standalone job runs its own scheduler. Leave out --scheduler.")
    if output not in (None, "-") and not Path(str(output)).parent.is_dir():
        raise AmlDaskError(f"Cannot write {output}: its folder does not exist. Change --output.")
    if settings.tls == "vault":
        raise AmlDaskError(
            "A rendered job has no key in the vault. Use `amldask submit`, or give `--tls storage`."
        )
    settings = _without_priced_budget(settings, say)
    if not component:
        preflight.check_mounts(settings)
    file = Path(script.stem if output in (None, "-") else str(output))
    folder = file.with_name(f"{file.stem}-code")
    snapshot = CodeSnapshot(script, arguments, settings.code)
    settings = stack.under_header(settings, snapshot.header, "render --standalone", False, say)
    settings = within_budget(settings, 1, settings.spot)
    by_size = settings.gpu is None and (settings.vm_size or "").upper().startswith("STANDARD_N")
    machines = builder.Machines(gpu=by_size or builder.guess_gpu(settings))
    folders = builder.Places() if component else mounted_share(settings, snapshot)
    name = "dask_" + re.sub(r"[^a-z0-9]+", "_", script.stem.lower())[:200]
    standalone = builder.Standalone(
        script=snapshot.script,
        code=f"./{folder.name}",
        component=name if component else None,
        results_problem="only a job of `amldask submit` mounts it",
    )
    job = built(settings, settings.session or OFFLINE, None, snapshot, machines, folders, standalone, say)
    render.render_job(job)  # A mistake shows before anything is written.
    if settings.environment == image.HERE:
        archive = copying.saved(Contents(), file.parent, say)
        job = job.with_uploads(archive={**archive, "path": f"./{Path(archive['path']).name}"})
    snapshot.save(folder)
    job = _with_private_file(job, folder, say)
    if component and job.archive:
        shutil.move(file.parent / job.archive["path"], folder / render.ARCHIVE_FILE)
    warn_of_imports(job, snapshot, say)
    if component and settings.serverless:
        say("Warning: a component names no compute. Set resources.instance_type on its step.")
    kept = [f"{folder}{os.sep}"]
    if job.archive and not component:
        kept.append(str(file.parent / job.archive["path"]))
    say(f"The job needs {' and '.join(kept)} beside the YAML file.")
    return job


def _without_priced_budget(settings: Settings, say: Say) -> Settings:
    """No price is known offline, so --lifetime has to stand for a header's or a file's budget in money."""
    if not settings.budget or settings.budget.unit == NODE_HOURS:
        return settings
    source = settings.origin.sources.get("budget", "--budget")
    if (
        source == "--budget"
        or settings.origin.sources.get("lifetime") != "--lifetime"
        or not settings.lifetime
    ):
        raise AmlDaskError(
            f"No price is known offline, so a rendered job cannot keep to {settings.budget} ({source}). Give "
            "--budget in node-hours, or --lifetime in its place."
        )
    say(f"No price is known offline, so --lifetime limits the job, and not the budget of {settings.budget}.")
    return settings.model_copy(update={"budget": None})


def _with_private_file(job: JobSpec, code: Path, say: Say) -> JobSpec:
    """Its path follows the code folder's, so rendering again replaces it, and a step's line stays true."""
    if job.tls == "off":
        say(UNENCRYPTED)
        if job.component:
            (code / render.LAUNCHER_FILE).write_bytes(private.content(job, None))
        return job
    folder = files.rendered_folder() / hashlib.sha256(os.fsencode(code.resolve())).hexdigest()[:16]
    return save_private_file(job, private.content(job, tls.new_key()), folder, say)
