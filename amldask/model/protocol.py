"""What commands and their scheduler tell each other, as JSON.

A scheduler may outlive an upgrade, so any change needs a new `PROTOCOL`.
One of another is only named and ended.
"""

from __future__ import annotations

from typing import Literal, TypedDict

from amldask.model.job import Job, Reason
from amldask.model.pool import Pool
from amldask.model.session import Limits
from amldask.node.messages import Layer
from amldask.settings.stored import Document, Stored

PROTOCOL = 6
#: Seconds for which a change of code waits for earlier work.
WORK_TIME = 120.0


class About(Document):
    """What one of our schedulers adds to Dask's `identity`."""

    session: str = ""
    owner: str = ""
    #: Its minor version.
    python: str = ""
    protocol: int = 1


class Workers(Document):
    """Those of one job."""

    count: int = 0
    #: Nodes that have workers.
    nodes: int = 0
    #: Workers on each node, once one has said.
    processes: int | None = None
    #: Whether every worker has joined and can be reached, but for those of nodes lost since.
    ready: bool = False
    #: Ranks that had workers and now have none.
    empty: list[int] = []
    warning: str = ""
    #: What the worst placed of them can do with the caller's folder, and why no more.
    folder: Literal["read and write", "read", "none"] | None = None
    folder_problem: str = ""


class Snapshot(Document):
    """What is connected to a scheduler, with its copy of the record's jobs, pools and limits."""

    jobs: dict[str, Job] = {}
    pools: dict[str, Pool] = {}
    limits: Limits = Limits.model_construct()
    #: By job.
    workers: dict[str, Workers] = {}
    #: Ours or not.
    worker_count: int = 0
    #: Seconds since each pool had a task, and until each of the session's limits if nothing changes.
    idle: dict[str, float] = {}
    countdown: dict[str, float] = {}
    #: Why each pool that is not ended can buy no node.
    obstacles: dict[str, str] = {}
    #: The reason for the latest decision on each pool.
    decisions: dict[str, str] = {}
    #: Jobs that it has bought and has yet to submit.
    unsent: list[str] = []
    #: Why it cannot ask the backend, if its last try failed.
    backend_error: str | None = None
    #: Whether it has nodes, or a task would get some.
    nodes_coming: bool = False
    #: Whether tasks wait while there is no worker, and if so why none will come.
    starved: bool = False
    stalled: str | None = None
    notes: list[str] = []
    #: The latest tasks that ran out of memory.
    out_of_memory: list[str] = []
    #: The results on the scheduler's disk, and what to know of them.
    kept_bytes: int = 0
    kept: str = ""
    #: Whether it has datasets from before it started, which only `down` discards.
    has_earlier_datasets: bool = False

    def workers_of(self, job: Job) -> Workers:
        return self.workers.get(job.name) or Workers()


class Change(Document):
    """What a command changes in the record, apart from pools. The scheduler takes all of it or none."""

    session: str = ""
    owner: str = ""
    limits: Stored | None = None
    code: list[str] | None = None
    #: Jobs that the command has submitted or is about to, and jobs that it has seen end.
    jobs: list[Job] = []
    #: Ends every pool and job of the session, with this as the detail.
    stop: str | None = None


class Drain(Document):
    """Moves these jobs' data to other workers and ends them. With `force` they end even if it cannot move."""

    jobs: list[str]
    reason: Reason
    detail: str
    timeout: float | None
    force: bool = False


class Reply(Document):
    #: Why nothing was changed.
    refusal: str = ""
    #: Jobs for the command to submit, with the user's sign-in.
    submit: list[Job] = []
    #: Jobs whose nodes were told to exit, for the command to cancel.
    ended: list[str] = []


class Bundle(TypedDict):
    """A folder given by `--code`, or one top-level module or package. Sending it again replaces it."""

    #: The folder that goes on the import path.
    root: str
    #: One of the two is empty.
    folder: str
    module: str
    #: The digest of each file, by its path from `root`.
    files: dict[str, str]
    #: The files that the sender has loaded as modules, and so cannot do without.
    loaded: list[str]
    #: A package's files and folders that git ignores. They are not sent, but a node may have them.
    ignored: list[str]
    #: By digest, compressed.
    contents: dict[str, bytes]


class StagedLayer(TypedDict):
    """A layer whose archive is on the scheduler's disk, and which nodes are not yet told of."""

    pool: str
    archive: str
    layer: Layer


class CodeRequest(TypedDict, total=False):
    """`amldask_code`, which is no JSON since it carries files."""

    bundles: list[Bundle]
    #: Seconds for earlier work. With `probe`, a change that would have to wait is only described.
    work_time: float
    probe: bool
    #: From a client: its id, the last mark on its stream, and the top-level names that it has loaded.
    client: str
    mark: str
    loaded: list[str]
    #: Names among the session's modules that it has as installed packages.
    installed: list[str]
    #: From `sync`, whose bundles yield to what clients have loaded, with what changed in the environment.
    sync: bool
    layers: list[StagedLayer]
    packages: list[str]
    path_files: list[str]


class CodeReply(TypedDict, total=False):
    #: Why the change was not made, with the way out.
    refusal: str
    #: To a probe: what the change would wait for.
    waits: str
    #: The top-level names and the folders that have changed.
    changed: list[str]
    notes: list[str]
