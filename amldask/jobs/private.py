"""A job's private file: the launcher, the node's spec, the user's variables and prologue, and the key.

It is a zip that Python runs, after one line for the shell. The same job gives the same bytes, whatever its
size and deadline, so a pool's later jobs find it stored already.
"""

from __future__ import annotations

import base64
import hashlib
import io
import json
import re
import shlex
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import amldask.node
from amldask.errors import AmlDaskError
from amldask.model.spec import JobSpec
from amldask.node.messages import KEY_FILE, SPEC_FILE
from amldask.settings import set_aside

#: Linux starts no program that has a longer variable.
MAX_VARIABLE = 128 * 1024
#: Of `amldask.node`. Each imports only those before it.
LAUNCHER_MODULES = (
    "messages",
    "dask_internals",
    "layout",
    "prepare",
    "openssl",
    "key",
    "imports",
    "shared",
    "survey",
    "manifest",
    "relocate",
    "archive",
    "layers",
    "file_events",
    "effects",
    "caller",
    "probe",
    "project",
    "rules",
    "strays",
    "watch",
    "folders",
    "connections",
    "life",
    "transfer",
    "hung",
    "worker",
    "launcher",
)
STANDALONE_MODULES = (
    "repeat",
    "failure_list",
    "script",
    "results",
    "job_rules",
    "child",
    "host",
    "standalone",
)
#: The keys of a node's spec that differ among the jobs of one pool. None is a value of the user's.
PER_JOB = ("nodes", "deadline", "lifetime", "identities", "results_output", "results_problem")
PER_JOB_OF_PROJECT = ("mount", "problem")


def content(job: JobSpec, key: str | None) -> bytes:
    """A key that nodes read from the vault is left out."""
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in _variables(job).items())
    file = io.BytesIO(_launcher(bool(job.script)))
    members = {SPEC_FILE: compact(_shared_spec(job))}
    if key and not job.key_url:
        members[KEY_FILE] = key
    with zipfile.ZipFile(file, "a") as archive:
        for name, text in members.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
    return base64.b64encode(exports.encode()) + b"\n" + file.getvalue()


def as_variable(job: JobSpec) -> str:
    """How it travels under `tls: off`."""
    text = base64.b64encode(content(job, None)).decode()
    if len(text) >= MAX_VARIABLE - 100:
        raise AmlDaskError(
            f"With `tls: off` a job's variables, prologue and Dask configuration share one variable of "
            f"{MAX_VARIABLE // 1024} KiB with amldask's launcher, and do not fit. Shorten them, or leave "
            "TLS on."
        )
    return text


def folder(owner: str, session: str) -> str:
    """Where a session's private files are stored. Its names may come from anyone's job labels."""
    return "/".join(["private", *(re.sub(r"[^\w-]", "-", name, flags=re.A) for name in (owner, session)), ""])


def name(job: JobSpec, stored: bytes) -> str:
    digest = hashlib.sha256(stored).hexdigest()[:32]
    return f"{folder(job.settings.owner, job.session)}{job.scheduler_id}-{digest}.zip"


def per_job(job: JobSpec) -> dict[str, Any]:
    """What the job's own definition adds to the spec in its private file."""
    spec: dict[str, Any] = dict(job.for_launcher)
    found = {key: spec[key] for key in PER_JOB}
    if spec["project"]:
        found["project"] = {key: spec["project"][key] for key in PER_JOB_OF_PROJECT}
    return found


def check_sizes(job: JobSpec) -> None:
    sources = {
        "AMLDASK_NODE_PROLOGUE": "the prologue",
        "AMLDASK_NODE_SPEC": "--pip, your Dask config and a script's arguments",
    }
    for variable, value in {**_variables(job), "AMLDASK_NODE_SPEC": compact(job.for_launcher)}.items():
        if len(f"{variable}={value}".encode()) >= MAX_VARIABLE:
            source = sources.get(variable, f"--env {variable}")
            raise AmlDaskError(
                f"A node takes at most {MAX_VARIABLE // 1024} KiB for {source}. Shorten it, or send it as a "
                "file with --code."
            )


def compact(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _shared_spec(job: JobSpec) -> dict[str, Any]:
    """A component has no variables, so its file holds the whole spec."""
    spec: dict[str, Any] = dict(job.for_launcher)
    if job.component:
        return spec
    if spec["project"]:
        spec["project"] = {**spec["project"], **dict.fromkeys(PER_JOB_OF_PROJECT)}
    return {**spec, **dict.fromkeys(PER_JOB)}


def _variables(job: JobSpec) -> dict[str, str]:
    variables = set_aside.for_job(job.settings.env)
    if job.share:
        variables = set_aside.for_this_machine(variables)
    if job.settings.prologue:
        variables["AMLDASK_NODE_PROLOGUE"] = "\n".join(job.settings.prologue)
    return dict(sorted(variables.items()))


@cache
def _launcher(standalone: bool) -> bytes:
    """A zip of the launcher's modules, unchanged, in one script. Together they compress best."""
    sources = Path(amldask.node.__file__).parent
    names = LAUNCHER_MODULES + STANDALONE_MODULES * standalone
    modules = {module: (sources / f"{module}.py").read_text("utf-8") for module in names}
    script = (sources / "bootstrap.py").read_text("utf-8") + f"\nstart({modules!a})\n"
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), script, zipfile.ZIP_DEFLATED)
    return file.getvalue()
