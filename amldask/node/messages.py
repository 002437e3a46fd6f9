"""What a node is told and what it says."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

#: Starts the line of a node's log that holds its `Exit`, as JSON.
EXIT_MARK = "amldask: exit "
#: In a 403 from Key Vault or a workspace, shows that a network rule refused, and not the lack of a role.
NETWORK_REFUSAL = "(?i)ForbiddenBy(Firewall|Connection)|address is not authorized|network access is disabled"
#: Of a task, the working folder of the client that submitted it, if that has said.
FOLDER_ANNOTATION = "amldask-folder"
#: In a process that has folders of the caller's at their own paths, this variable lists them, as JSON.
CALLERS_FOLDERS = "AMLDASK_NODE_CALLERS_FOLDERS"
#: Begins a scheduler's answer to a caller with no key.
NO_KEY = "This scheduler takes only callers that have its session's key."
#: OpenSSL's words for an answer that is not TLS.
NO_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
#: Holds the path of the job's private file. That has the spec and the key under these names.
PRIVATE_VARIABLE = "AMLDASK_NODE_PRIVATE"
SPEC_FILE = "spec.json"
KEY_FILE = "key.pem"
ExitReason = Literal["lifetime", "signal", "scheduler", "failure", "script", "idle"]
#: In the log of a standalone job's first node, these precede each line that the script wrote.
STDOUT_MARK, STDERR_MARK = "[script] ", "[script stderr] "
#: In a standalone job: amldask among its code, the report among its outputs, and its scheduler's address.
PACKAGE_ZIP, REPORT = "amldask-job/amldask.zip", "dask-report.html"
#: The folder that Azure ML keeps of a job; in it, the script's other files, and the list of all with sizes.
OUTPUTS = "outputs"
KEPT_FOLDER = "amldask-files"
KEPT_LIST = "amldask-files.json"
STANDALONE_VARIABLE = "AMLDASK_NODE_STANDALONE"
#: In an archive or a layer, the path of its `Manifest`.
MANIFEST = "/amldask-manifest.json"
#: Where files are listed by their hashes, this precedes the target of a link.
LINK = "-> "
#: In a task's metadata, its `Writes`.
WRITES = "amldask-writes"
#: In a standalone job's `outputs`, the list of its failed tasks, if any failed.
ERRORS = "amldask-errors.jsonl"


class Archive(TypedDict):
    """A copy of the user's environment. Its members have the paths that they have on the user's machine."""

    #: The job's input: a datastore URI, or a file for the SDK to upload.
    path: str
    sha256: str
    #: The folders and zip files that hold it all, each before any that lies in it.
    roots: list[str]
    python: str
    #: The folder of the interpreter that a virtual environment leads to.
    home: str
    #: Variables whose values are paths in the copy. Every reader of the workspace can see them.
    variables: dict[str, str]


class Location(TypedDict):
    """Where Python finds a top-level module."""

    #: None for a namespace package.
    file: str | None
    #: Those of a package.
    folders: list[str]


class Survey(TypedDict):
    """What a Python that has just started would import."""

    path: list[str]
    modules: dict[str, Location]
    #: The files and folders to which import hooks lead, such as those of editable packages.
    hooked: list[str]


class Manifest(TypedDict):
    """What the caller would import. An archive and each of its layers hold one, at MANIFEST."""

    #: By path, for what this archive or layer holds: a link's target after LINK, or a file's hash and
    #: mode; and its size.
    files: dict[str, tuple[str, int]]
    #: Of the paths and hashes of the whole copy, with this layer applied.
    digest: str
    modules: dict[str, Location]
    #: Those of `modules` that stay behind on purpose. A node may lack them, but not have another.
    left_out: list[str]
    #: The folders of the user's own code.
    projects: list[str]
    #: The caller's PYTHONPATH, the folders of the copy that are on PATH, and what activation sets.
    python_path: list[str]
    programs: list[str]
    variables: dict[str, str]


class Layer(TypedDict):
    """What one `sync` changed: an archive of the new files, and the paths of those that are gone."""

    sha256: str
    size: int
    roots: list[str]
    removed: list[str]


class Shared(TypedDict):
    """Where `shared_path` leads, and fsspec's options for it."""

    #: Empty where it is mounted, as the output after those of the settings.
    root: str
    options: dict[str, Any]


class Project(TypedDict):
    """The caller's project: the folder of amldask.yaml, or else the working folder."""

    #: Its paths on the caller's machine, the resolved one first.
    places: list[str]
    #: Its datastore path, which the job has as its last input and its last output.
    mount: str | None
    #: Where the caller's machine has a file share, and why a project that lies there is not mounted.
    share: str
    problem: str


class Writes(TypedDict, total=False):
    """What a task has changed."""

    #: Each path or URL as the scheduler has it, its size or None if it is deleted, and if it was appended to.
    files: list[tuple[str, int | None, bool]]
    #: Whether it has left a file on its node's own disk, or may have.
    on_node: bool
    #: Whether it has changed something that lasts, but that the scheduler cannot look at.
    unknown: bool


class Sharing(TypedDict):
    """What a node can do with a folder of the caller's, as the probe has shown."""

    #: The caller's paths that lead to the mount, and the mount's own. Empty if it is not used.
    places: list[str]
    mount: str
    writable: bool
    #: Why not for both reading and writing, where that was meant.
    problem: str


class FirstNode(TypedDict):
    """What the first node of a standalone job tells the others of its disk."""

    #: The script's working folder, and the names in it that are ours.
    folder: str
    own: list[str]
    #: Its mount of the job's results. Empty if it has none.
    mount: str


class JobSharing(Sharing):
    """In a standalone job the shared folder is `outputs`."""

    first: FirstNode


class Script(TypedDict):
    """What a standalone job runs. Paths are from its code folder."""

    path: str
    arguments: list[str]
    #: For the import path, besides the script's own.
    folders: list[str]


class Spec(TypedDict):
    """A node's instructions, from the job's private file. Its processes have them in AMLDASK_NODE_SPEC."""

    session: str
    pool: str
    nodes: int
    #: Empty in a standalone job, whose first node runs the scheduler and the script.
    scheduler: str
    script: Script | None
    #: None in a job that was rendered offline, whose nodes take the scheduler that they first meet.
    scheduler_id: str | None
    #: Where the vault has the key, if the private file has not.
    key_url: str | None
    #: Client ids of the compute's user-assigned identities, any of which may be the one that can read it.
    identities: list[str]
    deadline: float | None
    #: Seconds from boot, for a job with no deadline.
    lifetime: float | None
    death_timeout: float | None
    nworkers: int | None
    nthreads: int | None
    memory_limit: int | None
    resources: dict[str, float]
    ports: tuple[int, int]
    #: How many nodes share this machine.
    share: int
    local: bool
    #: The user's working folder, in which tasks start.
    directory: str | None
    project: Project | None
    working_folder: str
    #: For a standalone job. A session's scheduler has these two among its limits.
    repeat_run: bool
    held_timeout: float | None
    #: Of a standalone job: the number of the output in which its nodes share `outputs`, or why it has none.
    results_output: int | None
    results_problem: str
    archive: Archive | None
    shared: Shared | None
    gpu: bool | None
    gpu_expected: bool
    local_directory: str | None
    #: By place, the folder to link there; None for the job's input of the same number.
    mounts: dict[str, str | None]
    #: The same for the job's outputs.
    outputs: dict[str, str | None]
    config: dict[str, Any]
    #: Names of the variables that the user set.
    variables: list[str]
    #: The rest is `model.spec.Software`, and whether pip may supply what is missing.
    python: str | None
    requires_python: str | None
    required: list[str]
    advised: list[str]
    overruled: list[str]
    pip_options: list[str]
    install: bool


class JoinRequest(TypedDict):
    """What a node says of itself in `amldask_join`."""

    session: str
    pool: str
    nodes: int
    scheduler_id: str | None
    #: The fields of a `Layout`.
    layout: tuple[int, int, int]
    #: Seconds of the scheduler's silence after which the node has ended itself.
    death_timeout: float | None
    resources: dict[str, float]
    warning: str
    uptime: float
    deadline: float | None


class WatchReply(TypedDict, total=False):
    """The answer to `amldask_watch`, with one key. That to `amldask_join` has `stop` or nothing."""

    #: Why the node must end.
    stop: str
    #: A worker on another node, which this node is to try to reach.
    dial: str
    carry_on: bool


class Origin(TypedDict):
    """Where a worker comes from. It registers with this under the key `amldask`."""

    scheduler: str | None
    job: str
    rank: int
    nodes: int
    processes: int
    sharing: Sharing


class TimeUsed(TypedDict, total=False):
    """What the first node of a standalone job adds to its `Exit`."""

    #: Since it booted, and the part of them in which the job's threads had tasks.
    seconds: float
    busy: float


class Exit(TimeUsed):
    """Why a node ended. `scheduler` means that it said so, or could not be reached, or was another one."""

    format: Literal[1]
    code: int
    reason: ExitReason
    detail: str
