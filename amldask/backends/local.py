"""Pools as processes on this machine: the job's command, once for each node."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from amldask.backends.base import Compute, Instance, labelled
from amldask.errors import BackendError
from amldask.model.job import Job
from amldask.node.dask_internals import machine_size
from amldask.node.messages import Shared
from amldask.settings import Workspace, set_aside
from amldask.store import files

#: Final jobs that are kept, with their logs.
KEPT_JOBS = 200


class LocalBackend:
    """A job is a folder. Its supervisor and nodes hold locks in it for exactly as long as they live."""

    workspace: Workspace | None = None
    poll_interval = 0.05

    @property
    def _jobs(self) -> Path:
        return files.runtime_folder() / "jobs"

    def limit(self, deadline: float) -> None:
        """Nothing here waits."""

    def tags(self) -> dict[str, str]:
        return {}

    def compute_errors(self, pool: str) -> list[str]:
        return []

    def compute(self, pool: str) -> Compute:
        cores, memory = machine_size()
        return Compute(pool, "this machine", cores=cores, memory=memory)

    def serverless(self, name: str, size: str | None, spot: bool) -> Compute:
        return self.compute(name)

    def this_instance(self) -> Instance | None:
        return None

    def submit(self, name: str, job_yaml: str) -> Job:
        if existing := self.get(name):
            return existing
        document = yaml.load(job_yaml, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        variables = {k: v for k, v in os.environ.items() if not k.startswith("AMLDASK_NODE_")}
        if os.environ.get("AMLDASK_NODE_ROLE") == "scheduler":  # It limits its own threads, not the nodes'.
            variables.pop("OPENBLAS_NUM_THREADS", None)
        variables |= {"AMLDASK_NODE_PYTHON": sys.executable, **document["environment_variables"]}
        variables = set_aside.for_this_machine(variables)
        private_file = document.get("inputs", {}).get("private_file", {}).get("path", "")
        definition = {
            "command": document["command"].replace("'${{inputs.private_file}}'", shlex.quote(private_file)),
            "nodes": document["resources"]["instance_count"],
            "timeout": document.get("limits", {}).get("timeout"),
            "labels": {**document.get("tags", {}), **document["properties"]},
            "created": time.time(),
        }
        with _explained("start the local job"), ExitStack() as stack:
            self._prune()
            folder = self._jobs / name
            folder.mkdir(parents=True)
            if "code" in document:
                shutil.move(document["code"], folder / "code")
            locks = [
                stack.enter_context(open(folder / f"{who}.lock", "w")) for who in ("supervisor", "nodes")
            ]
            for lock in locks:
                files.try_lock(lock.fileno())
            files.write_atomically(folder / "job.json", json.dumps(definition))
            supervisor = Path(__file__).with_name("local_job.py")
            files.start_detached(
                [sys.executable, supervisor, str(locks[1].fileno())],
                folder / "supervisor.log",
                cwd=folder,
                env=variables | {"AMLDASK_NODE_JOB": name},
                pass_fds=[lock.fileno() for lock in locks],
            )
        return labelled(name, "Running", definition["nodes"], definition["labels"], definition["created"])

    def get(self, name: str) -> Job | None:
        folder = self._jobs / name
        try:
            definition = json.loads((folder / "job.json").read_text())
            cancelled = (folder / "cancel").exists()
            if _held(folder / "nodes.lock"):
                status = "CancelRequested" if cancelled else "Running"
            else:
                outcome = next((path.suffix[1:] for path in folder.glob("outcome.*")), None)
                status = outcome or ("Canceled" if cancelled else "Failed")
        except (OSError, ValueError):
            return None
        return labelled(name, status, definition["nodes"], definition["labels"], definition["created"])

    def find(self, **properties: str) -> list[Job]:
        """Each of its jobs is a worker's."""
        jobs = filter(None, (self.get(folder.name) for folder in self._jobs.glob("*")))
        wanted = {key.removeprefix("dask_"): value for key, value in properties.items() if key != "dask_role"}
        return sorted((job for job in jobs if wanted.items() <= vars(job).items()), key=lambda j: j.submitted)

    def find_tagged(self, session: str) -> list[Job]:
        return self.find(dask_session=session)

    def cancel(self, name: str) -> None:
        folder = self._jobs / name
        with suppress(OSError):
            (folder / "cancel").touch()
        if not (folder / "cancel").exists() or not _held(folder / "supervisor.lock"):
            for process in psutil.process_iter():
                with suppress(psutil.Error):
                    if process.environ().get("AMLDASK_NODE_JOB") == name:
                        process.kill()

    def log_files(self, name: str) -> dict[str, str]:
        paths = {path.stem.removeprefix("node-"): path for path in (self._jobs / name).glob("node-*.log")}
        return {rank: str(paths[rank]) for rank in sorted(paths, key=int)}

    def read_log(self, place: str, start: int) -> Iterator[bytes]:
        return files.read_from(Path(place), start)

    def failure(self, name: str) -> str:
        with suppress(OSError):
            return (self._jobs / name / "supervisor.log").read_text().strip()
        return ""

    def shared_storage(self, owner: str) -> Shared:
        return Shared(root=str(files.home() / "shared"), options={})

    def data_storage(self, source: str) -> Shared:
        if not Path(source).is_absolute():
            raise BackendError(
                f"On the local backend a place needs a folder's full path, not {source!r}. Change it in "
                "`mounts` or `outputs`, or configure a workspace.",
                400,
            )
        return Shared(root=source, options={})

    def find_upload(self, name: str, size: int) -> str | None:
        return None

    def upload(self, name: str, file: Path, progress: Callable[[int], None]) -> str:
        return str(file)

    def upload_code(self, folder: Path) -> str:
        with _explained("keep the job's code"):
            kept = Path(tempfile.mkdtemp(prefix="code-", dir=files.runtime_folder()))
            return str(shutil.copytree(folder, kept, dirs_exist_ok=True))

    def store_private_file(self, name: str, content: bytes) -> str:
        with _explained("store the job's private file"):
            files.write_atomically(path := files.runtime_folder() / name, content)
        return str(path)

    def delete_private_files(self, prefixes: Collection[str], rendered: Collection[str]) -> None:
        for prefix in prefixes:
            for path in files.runtime_folder().glob(f"{prefix}*"):
                path.unlink(missing_ok=True)

    def put_secret(self, name: str, value: str) -> str:
        path = files.runtime_folder() / f"{name}.json"
        with _explained("store the session's TLS key"):
            files.write_atomically(path, json.dumps({"value": value}))
        return path.as_uri()

    def delete_secret(self, name: str) -> None:
        (files.runtime_folder() / f"{name}.json").unlink(missing_ok=True)

    def _prune(self) -> None:
        for job in [job for job in self.find() if not job.live][:-KEPT_JOBS]:
            shutil.rmtree(self._jobs / job.name, ignore_errors=True)


def _held(lock: Path) -> bool:
    with suppress(FileNotFoundError), open(lock) as file:
        return not files.try_lock(file.fileno(), shared=True)
    return False


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BackendError(f"Could not {action}: {error}. Free some space, or set TMPDIR.", 400) from error
