"""Which software the nodes need, and the Azure ML environment that provides it."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from amldask.errors import AmlDaskError

CPU_IMAGE = "mcr.microsoft.com/azureml/openmpi4.1.0-ubuntu22.04:latest"
GPU_IMAGE = "mcr.microsoft.com/azureml/openmpi5.0-cuda12.4-ubuntu22.04:latest"
#: Workers refuse to start unless these equal the scheduler's.
DASK = ("dask", "distributed")
#: Dask's messages pass through these.
PROTOCOL = ("cloudpickle", "lz4", "msgpack", "tornado")
DATA_STACK = ("adlfs", "fsspec", "netcdf4", "numpy", "pandas", "pyarrow", "scipy", "xarray", "zarr")


class Software(NamedTuple):
    #: The minor version, or None to take any.
    python: str | None
    #: Requirements without which a node does not start.
    required: list[str]
    #: Requirements whose absence is only reported.
    advised: list[str]
    pip_options: list[str]

    @property
    def pip_lines(self) -> list[str]:
        """In a stable order: Azure ML builds a new image whenever this list changes."""
        return [*self.pip_options, *sorted([*self.required, *self.advised], key=str.lower)]


def package_name(requirement: str) -> str:
    found = re.match(r"(?:[\w-]+::)?([\w.-]*)", requirement.strip())
    return re.sub(r"[-_.]+", "-", found[1]).lower() if found else ""


def choose_software(python: str | None, versions: Mapping[str, str], extra: Iterable[str]) -> Software:
    """Pins `versions`. The user's `extra` lines replace our pins, except Dask's own."""
    from packaging.requirements import Requirement

    options = [line for line in extra if line.startswith("-")]
    added = [line for line in extra if not line.startswith("-")]
    for line in added:
        name = package_name(line)
        if name in DASK and not Requirement(line).specifier.contains(versions[name], prereleases=True):
            raise AmlDaskError(
                f"--pip asks for {line}, but the scheduler runs {name} {versions[name]} and workers must "
                "match it. Drop that line, or install that version here and start a new session."
            )
    named = set(map(package_name, added))
    required = {*added, *(f"{name}=={versions[name]}" for name in DASK)}
    advised = [f"{name}=={versions[name]}" for name in sorted(versions.keys() - named - set(DASK))]
    return Software(python, sorted(required), advised, list(dict.fromkeys(options)))


def built_environment(
    software: Software, gpu: bool, conda: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """An inline environment: the user's conda file, if any, with whatever it leaves open filled in."""
    document = copy.deepcopy(dict(conda or {"name": "amldask", "channels": ["conda-forge"]}))
    listed = document.get("dependencies") or []
    packages = [item for item in listed if isinstance(item, str)]
    pip = [line for item in listed if isinstance(item, dict) for line in item["pip"]]
    if software.python:
        packages = [item for item in packages if item.strip() != "python"]
    present = set(map(package_name, packages + pip))
    if "python" not in present and software.python:
        packages.insert(0, f"python={software.python}")
    if "pip" not in present:
        packages.append("pip")
    if conda:
        software = software._replace(
            advised=[line for line in software.advised if package_name(line) not in present]
        )
    added = [line for line in software.pip_lines if line not in pip]
    document["dependencies"] = [*packages, {"pip": pip + added}]
    return {"image": GPU_IMAGE if gpu else CPU_IMAGE, "conda_file": document}


def named_environment(text: str) -> str | dict[str, Any]:
    """A registered environment in the one spelling that job YAML takes, or an image."""
    name = text.removeprefix("azureml:")
    if name.startswith(("//", "/subscriptions/")):
        return "azureml:" + name
    if name == text and "/" in text and re.fullmatch(r"[\w.:/@-]+", text):
        return {"image": text.removeprefix("docker://")}
    if re.fullmatch(r"[A-Za-z0-9][\w.-]*([:@][\w.-]+)?", name):
        name = name.removesuffix(":latest")
        return "azureml:" + (name if re.search("[:@]", name) else name + "@latest")
    raise AmlDaskError(
        f"--environment: {text!r} is not a registered name (NAME:VERSION, NAME@latest), an image "
        "(REGISTRY/NAME:TAG, docker://NAME:TAG) or a conda file (*.yml). Give one of those."
    )
