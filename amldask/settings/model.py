"""The settings. A key is its flag with underscores, and its description is the flag's help."""

from __future__ import annotations

import getpass
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, PrivateAttr

from amldask.settings import values

Duration = Annotated[float | None, PlainValidator(values.duration)]
Count = Annotated[int, BeforeValidator(values.count), Field(ge=0)]
CountOrAuto = Annotated[int | None, PlainValidator(values.count_or_auto)]
Name = Annotated[str, PlainValidator(values.name)]
Port = Annotated[int, PlainValidator(values.port)]
Text = Annotated[str, PlainValidator(values.literal)]
Lines = Annotated[tuple[str, ...], PlainValidator(values.lines)]
Folder = Annotated[Path, BeforeValidator(values.literal)]
Word = BeforeValidator(lambda value: str(value).strip().lower())


def key(default: Any, description: str, *, secretive: bool = False) -> Any:
    """A setting. The value of a secretive one is never repeated in a message."""
    return Field(default=default, description=description, repr=not secretive)


def login_name() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError, ImportError):
        user = str(os.getuid()) if hasattr(os, "getuid") else "user"
    return re.sub(r"[^A-Za-z0-9_.@+-]", "-", f"{user}@{socket.gethostname()}")[:128]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


@dataclass(frozen=True)
class SettingsOrigin:
    """Where settings came from."""

    path: Path | None = None
    #: The values in that file, and those of flags, arguments and variables.
    file: dict[str, Any] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)
    #: For each key, the highest place that sets it, in a message's words.
    sources: dict[str, str] = field(default_factory=dict)


class Ceilings(Model):
    nodes: Annotated[Count, Field(ge=1)] | None = None
    lifetime: Duration = None


class NodeSettings(Model):
    """What all nodes of a pool share. A live pool keeps the values that it started with."""

    nworkers: CountOrAuto = key(None, "Worker processes on each node (default: as Dask advises; one a GPU).")
    nthreads: CountOrAuto = key(None, "Threads in each process (default: the node's cores, shared out).")
    memory_limit: Annotated[int | None, PlainValidator(values.memory)] = key(
        None, "Memory for each process, such as 4GiB (default: the node's memory, shared out)."
    )
    resources: Annotated[dict[str, float], PlainValidator(values.resources)] = key(
        {}, 'Dask resources that each worker offers, such as "licence=1,disk=2".'
    )
    worker_ports: Annotated[tuple[int, int], PlainValidator(values.port_range)] = key(
        (30000, 30100), "Ports for workers and nannies, two a process (default: 30000:30100)."
    )
    lifetime: Duration = key(None, "End the pool this long after it is submitted, such as 8h (default: off).")
    death_timeout: Duration = key(300, "How long a node waits for a silent scheduler (default: 5m).")
    environment: Text | None = key(
        None,
        "`here` (a copy of yours), a registered name, an image or a conda file (default: one is built).",
    )
    pip: Lines = key((), "A package or requirements file to add. Repeat for more.")
    install_at_boot: bool = key(False, "Let nodes pip-install what their environment lacks.")
    env: Annotated[dict[str, str], PlainValidator(values.variables)] = key(
        {}, "KEY=VALUE for the nodes, and for a scheduler that this starts. Repeat for more.", secretive=True
    )
    prologue: Lines = key((), "Shell lines to run before the workers or the scheduler start.", secretive=True)
    mounts: Annotated[dict[str, str], PlainValidator(values.mounts)] = key(
        {}, "Places on every node, each mapped to a datastore path or data asset, read-only."
    )
    outputs: Annotated[dict[str, str], PlainValidator(values.mounts)] = key(
        {}, "Places on every node, each mapped to a datastore path, writable."
    )
    gpu: Annotated[bool | None, BeforeValidator(values.switch_or_auto)] = key(
        None, "Whether nodes run one process a GPU on a CUDA image (default: where the VM size has GPUs)."
    )
    local_directory: Text | None = key(
        None, "Where nodes spill data (default: a local disk that is writable)."
    )
    working_folder: Annotated[Literal["auto", "scratch"], Word] = key(
        "auto", "`scratch` lets tasks write to their node's own disk, which is lost with it (default: auto)."
    )


class PoolSettings(NodeSettings):
    """What may stand under `pools: {NAME: ...}`."""

    nodes: Count = key(1, "The pool's total number of nodes (default: 1).")
    at_least: Count | None = key(None, "Settle for this many nodes if no more have started by --timeout.")
    min_nodes: Count | None = key(None, "Scale with the work, keeping at least this many nodes.")
    max_nodes: Count | None = key(None, "Scale with the work, up to this many nodes.")
    replace: bool = key(True, "Replace the lost nodes of a fixed pool (default: true).")
    fallback: Name | None = key(None, "The compute that gives nodes when the pool's own does not.")
    fallback_after: Duration = key(600, "How long a job may be queued before that (default: 10m).")
    tags: Annotated[dict[str, str], PlainValidator(values.tags)] = key(
        {}, "Tags for every job, such as a cost centre."
    )


class Settings(PoolSettings):
    backend: Annotated[Literal["local", "azure"], Word] | None = key(
        None, "Where pools run: local or azure (default: azure if a workspace is configured)."
    )
    subscription: Text | None = key(None, "The workspace's subscription id.")
    resource_group: Text | None = key(None, "The workspace's resource group.")
    workspace: Text | None = key(None, "The Azure ML workspace's name.")
    credential: Annotated[Literal["auto", "managed-identity", "cli", "environment", "default"], Word] = key(
        "auto", "How to sign in: managed-identity, cli, environment or default (default: by machine)."
    )
    owner: Annotated[str, PlainValidator(values.owner)] = Field(
        default_factory=login_name, description="Whose sessions these are (default: USER@HOST)."
    )
    limits: Ceilings = key(Ceilings.model_construct(), "Ceilings on a session's nodes and a pool's lifetime.")
    templates_dir: Folder | None = key(None, "A folder whose job.yaml.j2 or entrypoint.sh.j2 replaces ours.")

    session: Name | None = key(None, "The session's name (default: your only live one, or a new name).")
    scheduler: Annotated[str, PlainValidator(values.scheduler_address)] | None = key(
        None, "Join the scheduler at this tcp://IP:PORT and start none."
    )
    host: Annotated[str, PlainValidator(values.ip_address)] | None = key(
        None, "The private IP that the scheduler binds (default: this ComputeInstance's)."
    )
    port: Port | None = key(None, "The scheduler's port (default: 8786, then 8790-8799).")
    dashboard_port: Port | None = key(
        None, "The dashboard's port on loopback (default: 8787, or a free one)."
    )
    idle_timeout: Duration = key(3600, "End the pools after this long with no task or result (default: 1h).")
    held_timeout: Duration = key(
        8 * 3600, "End the pools after this long with only held results or hung tasks (default: 8h)."
    )
    sleep_after: Duration = key(
        None, "After this long with no task, keep the results and release the nodes (default: off)."
    )
    keep_every: Duration = key(
        600, "How often results are copied to the scheduler's disk while tasks run (default: 10m)."
    )
    keep_limit: Annotated[int | None, PlainValidator(values.disk)] = key(
        None, "Room for all your sessions' kept results, such as 50GiB, or off (default: half the free disk)."
    )
    keep_directory: Folder | None = key(None, "Where kept results are stored (default: the state folder).")
    repeat_run: bool = key(True, "Repeat each `client.run` on workers that join later (default: true).")
    budget: Annotated[Any, PlainValidator(values.budget)] = key(
        None, "End the pools at this spend, such as 40node-hours or 100USD (default: off)."
    )
    tls: Annotated[values.Tls, PlainValidator(values.tls)] = key(
        "storage", "How the key reaches nodes: storage, vault (also a bare --tls) or off (default: storage)."
    )

    pool: Name = key("cpu", "The pool: the name of an AmlCompute cluster (default: cpu).")
    vm_size: Annotated[str, PlainValidator(values.vm_size)] | None = key(
        None, "Run a standalone job on serverless nodes of this size, such as Standard_D8ds_v4."
    )
    spot: bool = key(False, "Run a standalone job on serverless spot nodes.")
    code: Folder | None = key(
        None, "A folder of modules to make importable on the scheduler and all workers."
    )

    _origin: SettingsOrigin = PrivateAttr(default_factory=SettingsOrigin)

    @property
    def origin(self) -> SettingsOrigin:
        return self._origin

    def with_origin(self, origin: SettingsOrigin) -> Settings:
        copy = self.model_copy()
        copy._origin = origin
        return copy

    @property
    def serverless(self) -> bool:
        return bool(self.vm_size or self.spot)

    def given(self, name: str) -> bool:
        """Whether the user set this key, in any place."""
        return name in self.model_fields_set


SIZE_KEYS = ("nodes", "at_least", "min_nodes", "max_nodes")
NODE_KEYS = tuple(NodeSettings.model_fields)
#: What the record keeps of a pool, of the limits and of the scheduler.
POOL_KEYS = (*PoolSettings.model_fields, "templates_dir")
LIMIT_KEYS = (
    "idle_timeout",
    "held_timeout",
    "budget",
    "sleep_after",
    "keep_every",
    "keep_limit",
    "keep_directory",
    "repeat_run",
)
SCHEDULER_KEYS = ("tls", "host", "port", "dashboard_port", "env", "prologue")
