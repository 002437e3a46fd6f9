"""Which software the nodes need, and the Azure ML environment that provides it."""

from __future__ import annotations

import copy
import platform
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from amldask.errors import AmlDaskError
from amldask.model.spec import Software

#: Dated tags, since Azure ML may build every image again when `latest` moves.
CPU_IMAGE = "mcr.microsoft.com/azureml/openmpi5.0-ubuntu24.04:20260901.v1"
GPU_IMAGE = "mcr.microsoft.com/azureml/openmpi5.0-cuda12.6-ubuntu24.04:20260621.v1"
#: Workers refuse to start unless these equal the scheduler's.
DASK = ("dask", "distributed")
#: Dask's messages pass through these.
PROTOCOL = ("cloudpickle", "lz4", "msgpack", "tornado")
DATA_STACK = ("adlfs", "fsspec", "netcdf4", "numpy", "pandas", "pyarrow", "scipy", "xarray", "zarr")
PINNED = (*DASK, *PROTOCOL, *DATA_STACK)
#: The value of `environment` that has nodes run a copy of the caller's.
HERE = "here"


def package_name(requirement: str) -> str:
    found = re.match(r"(?:[\w-]+::)?([\w.-]*)", requirement.strip())
    return re.sub(r"[-_.]+", "-", found[1]).lower() if found else ""


def applies(line: str, python: str | None) -> bool:
    """Whether a line of pip's has no marker that rules the nodes out. They run Linux, wherever this runs."""
    from packaging.requirements import Requirement

    if line.startswith("-") or ";" not in line or not (marker := Requirement(line).marker):
        return True
    is_ours = python in (None, "{}.{}".format(*sys.version_info))
    return marker.evaluate(node_markers(platform.python_version() if is_ours else f"{python}.99"))


def node_markers(version: str) -> dict[str, str]:
    """The values of markers on a node with this full version of Python."""
    return {
        "os_name": "posix",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": "x86_64",
        "platform_python_implementation": "CPython",
        "implementation_name": "cpython",
        "implementation_version": version,
        "python_full_version": version,
        "python_version": ".".join(version.split(".")[:2]),
    }


def leaves_open(line: str, version: str | None) -> bool:
    """Whether the user's line allows our version and names none itself, so that our pin can stand."""
    wanted = line.partition(";")[0]
    return (
        version is not None and not re.search(r"@|==(?![\d.]+\*)", wanted) and admits(wanted, version, False)
    )


def choose_software(python: str | None, versions: Mapping[str, str], extra: Iterable[str]) -> Software:
    """Pins `versions`. The user's `extra` lines replace our pins, except Dask's own."""
    from packaging.requirements import Requirement

    extra = [line for line in extra if applies(line, python)]
    options = [line for line in extra if line.startswith("-")]
    added = [line for line in extra if not line.startswith("-")]
    for line in added:
        name = package_name(line)
        if name in DASK and not Requirement(line).specifier.contains(versions[name], prereleases=True):
            raise AmlDaskError(
                f"--pip asks for {line}, but the scheduler runs {name} {versions[name]} and workers must "
                "match it. Drop that line, or install that version here and start a new session."
            )
    named = {name for line in added if not leaves_open(line, versions.get(name := package_name(line)))}
    required = {*added, *(f"{name}=={versions[name]}" for name in DASK)}
    pins = {name: f"{name}=={versions[name]}" for name in sorted(versions.keys() - set(DASK))}
    advised = [pin for name, pin in pins.items() if name not in named]
    overruled = [pin for name, pin in pins.items() if name in named and pin not in required]
    return Software(python, sorted(required), advised, list(dict.fromkeys(options)), overruled)


def admits(dependency: str, version: str, patches: bool = True) -> bool:
    """Whether a line of a conda file, in conda's form or pip's, allows this version or a patch of it."""
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    wanted = re.sub(r"^(?:[\w-]+::)?[\w.-]+\s*(\[.*?\])?", "", dependency.strip()).strip()
    if "|" in wanted:
        return any(admits(f"either {choice}", version, patches) for choice in wanted.split("|"))
    wanted = re.sub(r"(?<=[<>])(=?[\d.]*\d)\.?\*", r"\1", wanted)  # conda takes >=3.9.* for >=3.9.
    if plain := re.fullmatch(r"=?=?\s*(\d+(?:\.\d+)*)(?:\.?\*)?(?:[= ]\S+)?", wanted):
        return all(
            int(a) == int(b) for a, b in zip(plain[1].split("."), re.findall(r"\d+", version), strict=False)
        )
    try:
        tried = (version, version + ".99" * patches)
        return any(SpecifierSet(wanted).contains(each, prereleases=True) for each in tried)
    except InvalidSpecifier:
        return patches  # The node checks what was really installed.


def _refuse_contradictions(software: Software, dependencies: Iterable[str]) -> None:
    """Otherwise the user would learn it from a node, after the image has been built."""
    fixed = dict(
        line.split("==") for line in software.required if re.fullmatch(r"(dask|distributed)==[^;,]+", line)
    )
    fixed |= {"python": software.python} if software.python else {}
    for line in dependencies:
        name = package_name(line).removesuffix("-core")
        if name in fixed and not admits(line, fixed[name]):
            raise AmlDaskError(
                f"The conda file asks for {line}, but the scheduler runs {name} {fixed[name]} and workers "
                "must match it. Drop that line, or start the session from an environment with that version."
            )


def built_environment(
    software: Software, gpu: bool, conda: Mapping[str, Any] | None = None, python_line: str = ""
) -> dict[str, Any]:
    """An inline environment: the user's conda file, if any, with whatever it leaves open filled in.

    `python_line` is conda's line for the nodes' Python, where not every patch release will do.
    """
    document = copy.deepcopy(dict(conda or {"name": "amldask"}))
    channels = document.get("channels") or ["conda-forge"]
    # Unless told not to, conda adds Anaconda's channels, whose terms of service can stop a build.
    document["channels"] = (
        channels if {"defaults", "nodefaults"} & set(map(str, channels)) else [*channels, "nodefaults"]
    )
    listed = document.get("dependencies") or []
    packages = [item for item in listed if isinstance(item, str)]
    pip = [line for item in listed if isinstance(item, dict) for line in item["pip"]]
    pip = [line for line in pip if applies(line, software.python)]
    _refuse_contradictions(software, packages + pip)
    if software.python:  # Given a range, conda would take the newest.
        exact = rf"python\s*=?=?\s*{re.escape(software.python)}\b"
        packages = [item for item in packages if package_name(item) != "python" or re.search(exact, item)]
    replaced = set(map(package_name, software.required)) - set(DASK)
    pip = [line for line in pip if line.startswith("-") or package_name(line) not in replaced]
    present = set(map(package_name, packages + pip))
    if "python" not in present and software.python:
        packages.insert(0, python_line or f"python={software.python}")
    if "pip" not in present:
        packages.append("pip")
    if conda:
        pinned = {package_name(pin): pin.partition("==")[2] for pin in software.advised}
        chosen = {
            name for line in packages + pip if not leaves_open(line, pinned.get(name := package_name(line)))
        }
        software = software._replace(
            advised=[pin for pin in software.advised if package_name(pin) not in chosen]
        )
    added = [line for line in software.pip_lines if line not in pip]
    document["dependencies"] = [*packages, {"pip": pip + added}]
    return {"image": GPU_IMAGE if gpu else CPU_IMAGE, "conda_file": document}


def named_environment(text: str) -> str | dict[str, Any]:
    """A registered environment in the one spelling that job YAML takes, or an image."""
    name = text.removeprefix("azureml:")
    if re.fullmatch(r"//registries/[^/]+/environments/[^/]+", name):
        return f"azureml:{name}/labels/latest"
    if name.startswith(("//", "/subscriptions/")):
        return "azureml:" + name
    is_file = re.search(r"(?i)(\.txt|\.toml|\.lock|dockerfile)$", text)
    if (
        name == text
        and "/" in text
        and not is_file
        and re.fullmatch(r"(docker://)?\w(?!.*//)[\w.:/@-]+", text)
    ):
        return {"image": text.removeprefix("docker://")}
    if not is_file and re.fullmatch(r"[A-Za-z0-9][\w.-]*([:@][\w.-]+)?", name):
        name = name.removesuffix(":latest")
        return "azureml:" + (name if re.search("[:@]", name) else name + "@latest")
    raise AmlDaskError(
        f"--environment: {text!r} is not a registered name (NAME:VERSION, NAME@latest), an image "
        "(REGISTRY/NAME:TAG, docker://NAME:TAG) or a conda file (*.yml). Give one of those; "
        "requirements and pylock.toml go in --pip."
    )
