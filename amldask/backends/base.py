"""What a backend offers. Every method may raise BackendError."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from amldask.model.job import FINAL_STATUSES, Job, Price, State
from amldask.node.messages import Shared
from amldask.settings import Workspace, values

#: Among a job's logs, that of its image build. The others are named by rank.
BUILD_LOG = "build"
#: The name of a rendered job's private file, which `az` keeps as it uploads it.
RENDERED_FILE = "amldask-private.zip"


def labelled(name: str, status: str, nodes: int, labels: Mapping[str, object], created: float | None) -> Job:
    """A job as a backend has it. Anyone may have written its labels, so none is trusted to make sense."""

    def label(key: str) -> str:
        return re.sub(r"[^ -~]", "?", str(labels.get(f"dask_{key}") or ""))[:200]

    job = Job(name=name, status=status, nodes=nodes, session=label("session"), owner=label("owner"))
    job.pool, job.submitted = label("pool"), created or job.submitted
    job.state = State.FINAL if status in FINAL_STATUSES else State.REQUESTED
    job.script, job.private = label("script") or None, label("private")
    with suppress(ValueError):
        job.scheduler = None if job.script else values.scheduler_address(label("scheduler"))
        job.scheduler_id = values.name(label("scheduler_id"))
    return job


@dataclass(frozen=True)
class Compute:
    """The compute behind a pool. None stands for what the caller may not read."""

    name: str
    size: str
    max_nodes: int | None = None
    subnet: str | None = None
    low_priority: bool = False
    serverless: bool = False
    has_identity: bool = False
    cores: int | None = None
    memory: int | None = None
    gpus: int | None = None
    price: Price | None = None
    #: Nodes that the whole quota would allow, and those that its unused part does.
    quota_nodes: int | None = None
    free_quota_nodes: int | None = None
    #: Bytes of /dev/shm that suit the size, and the client ids of its user-assigned identities.
    shared_memory: int | None = None
    identities: tuple[str, ...] = ()
    #: Whether its workspace has a managed virtual network.
    managed_network: bool = False
    #: The workspace's registry or storage account, if a network rule keeps image builds from it.
    blocks_builds: str | None = None
    #: The workspace or its storage account, if a network rule keeps serverless nodes from it.
    blocks_serverless: str | None = None
    #: The ID of the workspace's registry, if it has no admin user, so that nodes pull as their identity.
    keyless_registry: str | None = None


@dataclass(frozen=True)
class Instance:
    """A ComputeInstance."""

    name: str
    address: str | None
    subnet: str | None
    #: Seconds without a notebook or terminal after which Azure stops it.
    idle_shutdown: float | None = None


class Backend(Protocol):
    #: None for the local backend.
    workspace: Workspace | None
    #: Seconds between looks at a job that is being waited for.
    poll_interval: float

    def limit(self, deadline: float) -> None:
        """Ends every request by this value of `time.monotonic()`, until it is called again."""

    def tags(self) -> dict[str, str]:
        """The workspace's."""

    def compute_errors(self, pool: str) -> list[str]:
        """What the compute says about the nodes that it cannot give."""

    def compute(self, pool: str) -> Compute:
        """The pool's compute. An unknown pool is an error that lists the real ones."""

    def serverless(self, name: str, size: str | None, spot: bool) -> Compute:
        """Nodes that belong to no cluster, under this name. Without a size, Azure ML chooses one."""

    def this_instance(self) -> Instance | None:
        """The ComputeInstance that this process runs on."""

    def submit(self, name: str, job_yaml: str) -> Job:
        """Starts the job. Submitting a name again makes no second job."""

    def get(self, name: str) -> Job | None:
        """The job as it is now, or None if there is none."""

    def find(self, **properties: str) -> list[Job]:
        """Jobs with these properties, final ones too. The newest may be missing."""

    def find_tagged(self, session: str) -> list[Job]:
        """Anyone's workers of this session, amlhpc's too. It reads every job that has a session's tag."""

    def cancel(self, name: str) -> None:
        """Asks for the job to end, without waiting."""

    def log_files(self, name: str) -> dict[str, str]:
        """Where each of the job's logs is, in the order of the ranks."""

    def read_log(self, place: str, start: int) -> Iterator[bytes]:
        """A log from this byte on, in pieces. A negative `start` counts from its end."""

    def failure(self, name: str) -> str:
        """What the service says about a failed job, if anything."""

    def shared_storage(self, owner: str) -> Shared:
        """Where this user's `shared_path` leads."""

    def data_storage(self, source: str) -> Shared:
        """Where `data_path` leads for a source that `mounts` or `outputs` could name."""

    def find_upload(self, name: str, size: int) -> str | None:
        """How a job names the upload, if it is there whole."""

    def upload(self, name: str, file: Path, progress: Callable[[int], None]) -> str:
        """Stores a file whole or not at all, and returns how a job names it. `progress` gets bytes sent."""

    def upload_code(self, folder: Path) -> str:
        """Stores a job's code, and returns how the job names it."""

    def store_private_file(self, name: str, content: bytes) -> str:
        """Stores it unless it is there, and returns how a job names it."""

    def delete_private_files(self, prefixes: Collection[str], rendered: Collection[str]) -> None:
        """Those whose names start so, and those of these inputs that `az` uploaded for a rendered file."""

    def put_secret(self, name: str, value: str) -> str:
        """Stores a secret that nodes can read, and returns its URL."""

    def delete_secret(self, name: str) -> None:
        """Removes the secret if it exists."""
