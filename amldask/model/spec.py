"""Everything that goes into a job: a pool's, or a standalone one."""

from __future__ import annotations

import math
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from amldask.errors import AmlDaskError
from amldask.model.job import Job
from amldask.node.messages import Archive, Project, Script, Shared, Spec
from amldask.settings import Settings
from amldask.settings.values import Tls

#: Seconds after the deadline at which Azure ML cancels a job whose nodes have not left by themselves.
TIMEOUT_MARGIN = 120
#: The version of the labels below.
LABEL_FORMAT = "1"
#: The version of a stored spec. A field may be added with a default; any other change needs a new one.
SPEC_FORMAT = 1
#: The fields that say where something of the job's has been stored.
UPLOADS = {"archive", "code", "private_file", "key_url"}
#: Names that a component's input or output may not have.
RESERVED = ("path", "user", "home", "pwd", "shell", "logname", "ld_library_path", "private_file")


def new_session_name() -> str:
    return f"dask-{secrets.token_hex(4)}"


def secret_name(scheduler_id: str) -> str:
    """Unique to one scheduler, since Key Vault does not let a deleted name be used again."""
    return "amldask-" + scheduler_id.removeprefix("Scheduler-")


class Software(NamedTuple):
    #: The minor version, or None to take any.
    python: str | None
    #: Requirements without which a node does not start.
    required: list[str]
    #: Requirements whose absence is only reported.
    advised: list[str]
    pip_options: list[str]
    #: The scheduler's versions of what the user chose another for: a difference is reported, never installed.
    overruled: Sequence[str] = ()
    #: The range of Pythons that a script's header allows.
    requires_python: str | None = None

    @property
    def pip_lines(self) -> list[str]:
        """In a stable order: Azure ML builds a new image whenever this list changes."""
        return [*self.pip_options, *sorted([*self.required, *self.advised], key=str.lower)]


@dataclass(frozen=True)
class JobSpec:
    settings: Settings
    session: str
    nodes: int
    scheduler: str
    software: Software
    #: The job's `environment` value.
    environment: str | dict[str, Any]
    #: None in a job that is rendered offline.
    scheduler_id: str | None = None
    deadline: float | None = None
    #: Seconds from now until the deadline, or from boot where there is none.
    lifetime: float | None = None
    #: Its session's, which the caller's settings need not say. With `off` the job has no input of ours.
    tls: Tls = "storage"
    #: Whether its session has only joined the scheduler, and so must leave the key in the vault.
    is_guest: bool = False
    #: Where nodes read the key under `tls: vault`.
    key_url: str | None = None
    #: The input that holds the rest of the job, once it is stored.
    private_file: str = ""
    dask_config: dict[str, Any] = field(default_factory=dict)
    #: How many nodes share one machine, which is only so on the local backend.
    share: int | None = None
    #: Whether the pool is thought to have GPUs, so that a node without any says so.
    gpu: bool = False
    #: Bytes of /dev/shm. None leaves Azure ML's 2 GB.
    shared_memory: int | None = None
    #: Whether a serverless job is to have the workspace's identity.
    managed_identity: bool = False
    #: Client ids of the compute's user-assigned identities.
    identities: list[str] = field(default_factory=list)
    #: None for the compute that the pool is named after.
    compute: str | None = None
    #: The fields that differ in a job on the pool's fallback compute.
    fallback: dict[str, Any] = field(default_factory=dict)
    #: What rendering has read from `templates_dir`, so that a pool's later jobs are like its first.
    overrides: dict[str, str] = field(default_factory=dict)
    #: The copy that `environment: here` asks for.
    archive: Archive | None = None
    shared: Shared | None = None
    #: The working folder of whoever started the pool.
    directory: str | None = None
    project: Project | None = None
    #: Of a standalone job: what it runs, its `code` value, and its name if it is a pipeline's component.
    script: Script | None = None
    code: str | None = None
    component: str | None = None
    #: The datastore path of `shared`, where that is reached as the output after the settings'.
    shared_mount: str | None = None
    #: The datastore path in which a standalone job's nodes share `outputs`, or why they have none.
    results_mount: str | None = None
    results_problem: str = ""

    def with_uploads(self, **places: Any) -> JobSpec:
        """With what is stored only once the spec has passed its checks: see `UPLOADS`."""
        if unknown := places.keys() - UPLOADS:
            raise TypeError(f"{unknown} is not uploaded.")
        return replace(self, **places)

    def for_job(self, job: Job) -> JobSpec:
        """As one of its pool's jobs is submitted now, with the time that is left."""
        left = job.deadline and max(job.deadline - time.time(), 1)
        on_fallback = self.fallback if job.compute else {}
        return replace(self, nodes=job.nodes, deadline=job.deadline, lifetime=left, **on_fallback)

    def without_results_mount(self, problem: str) -> JobSpec:
        return replace(self, results_mount=None, results_problem=problem)

    def without_project_mount(self, problem: str) -> JobSpec:
        if not self.project:
            return self
        return replace(self, project={**self.project, "mount": None, "problem": problem})

    @property
    def pool(self) -> str:
        return self.settings.pool

    @property
    def tags(self) -> dict[str, str]:
        return dict(sorted(self.settings.tags.items()))

    @property
    def timeout(self) -> int | None:
        return None if self.lifetime is None else math.ceil(self.lifetime) + TIMEOUT_MARGIN

    @property
    def inputs(self) -> dict[str, str]:
        mounts = [] if self.share else sorted(self.settings.mounts.items())
        # The SDK would take an asset without a version for a local folder, and upload that.
        sources = [re.sub(r"^azureml:[\w.-]+$", r"\g<0>@latest", source) for _, source in mounts]
        named = zip(mounts, sources, strict=True)
        inputs = {self._name("mount", place): source for (place, _), source in named}
        return inputs | ({"project_read_only": self.project_mount} if self.project_mount else {})

    @property
    def outputs(self) -> dict[str, str]:
        places = [] if self.share else sorted(self.settings.outputs.items())
        outputs = {self._name("output", place): path for place, path in places}
        ours = {"shared": self.shared_mount, "project": self.project_mount, "results": self.results_mount}
        return outputs | {name: path for name, path in ours.items() if path}

    @property
    def project_mount(self) -> str | None:
        return self.project["mount"] if self.project else None

    def _name(self, kind: str, place: str) -> str:
        """A component's are typed by people, so they follow the place: /data/raw is data_raw."""
        mounts, outputs = sorted(self.settings.mounts), sorted(self.settings.outputs)
        if not self.component:
            return f"{kind}_{(mounts if kind == 'mount' else outputs).index(place)}"
        names = [re.sub(r"[^a-z0-9]+", "_", each.lower()).strip("_") for each in mounts + outputs]
        name = names[index := (mounts + outputs).index(place)]
        usable = name[:1].isalpha() and name not in RESERVED and names.count(name) == 1
        return name if usable else f"_{name}_{index}"

    @property
    def serverless(self) -> bool:
        return bool(self.script and self.settings.serverless and not self.share)

    @property
    def private(self) -> str:
        """Where its session keeps what must be deleted at the end."""
        return "" if self.tls == "off" else "storage" if self.is_guest else self.tls

    @property
    def labels(self) -> dict[str, str]:
        """The first three are amlhpc's. Jobs outlive releases, so a label never changes its meaning."""
        labels = {
            "dask_session": self.session,
            "dask_pool": self.pool,
            "dask_role": "worker",
            "dask_owner": self.settings.owner,
            "dask_scheduler": self.scheduler,
            "dask_scheduler_id": self.scheduler_id,
            "dask_script": self.script and re.sub(r"[^\w./ +-]", "?", self.script["path"], flags=re.A)[-200:],
            "dask_private": self.private,
            "dask_format": LABEL_FORMAT,
        }
        return {key: value for key, value in labels.items() if value}

    @property
    def for_launcher(self) -> Spec:
        settings, software = self.settings, self.software
        return Spec(
            session=self.session,
            pool=self.pool,
            nodes=self.nodes,
            scheduler=self.scheduler,
            script=self.script,
            scheduler_id=self.scheduler_id,
            key_url=self.key_url,
            identities=self.identities,
            deadline=self.deadline,
            lifetime=None if self.deadline else self.lifetime,
            death_timeout=settings.death_timeout,
            nworkers=settings.nworkers,
            nthreads=settings.nthreads,
            memory_limit=settings.memory_limit,
            resources=settings.resources,
            ports=settings.worker_ports,
            share=self.share or 1,
            local=bool(self.share),
            directory=self.directory,
            project=self.project,
            working_folder=settings.working_folder,
            repeat_run=settings.repeat_run,
            held_timeout=settings.held_timeout if self.script else None,
            results_output=list(self.outputs).index("results") if self.results_mount else None,
            results_problem=self.results_problem,
            archive=self.archive,
            shared=self.shared,
            gpu=None if self.share and settings.gpu else settings.gpu,  # Locally, any pool name works.
            gpu_expected=self.gpu,
            local_directory=settings.local_directory,
            mounts={place: path if self.share else None for place, path in sorted(settings.mounts.items())},
            outputs={place: path if self.share else None for place, path in sorted(settings.outputs.items())},
            config=self.dask_config,
            variables=sorted(settings.env),
            python=software.python,
            requires_python=software.requires_python,
            required=software.required,
            advised=software.advised,
            overruled=list(software.overruled),
            pip_options=software.pip_options,
            install=settings.install_at_boot and not self.share,
        )


def dump_spec(job: JobSpec) -> dict[str, Any]:
    return dict(to_jsonable_python(vars(job) | {"settings": vars(job.settings), "format": SPEC_FORMAT}))


def load_spec(dumped: Mapping[str, Any]) -> JobSpec:
    """One that names no format has the first."""
    if dumped.get("format", 1) > SPEC_FORMAT:
        raise AmlDaskError("A later amldask has set this pool up. Upgrade, or end it with `amldask down`.")
    known = {entry.name: dumped[entry.name] for entry in fields(JobSpec) if entry.name in dumped}
    known["settings"] = Settings.model_validate(dumped["settings"])
    known["software"] = Software(*dumped["software"])
    return JobSpec(**known)
