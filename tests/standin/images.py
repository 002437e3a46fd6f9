"""Builds a job's environment with no network: a Python that has what the definition asks for, and no more.

The package index is what is installed here. An image is a virtual environment of hard links, and is kept.
"""

import functools
import hashlib
import os
import platform
import re
import shutil
import sys
import tempfile
import threading
import venv
from contextlib import suppress
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tests.standin import resources
from tests.standin.server import setup

CACHE = Path(tempfile.gettempdir(), f"amldask-images-{os.getuid()}")
#: Jobs that come together share one build.
BUILDING = threading.Lock()
PYTHON = platform.python_version()
OFFLINE = "(The stand-in builds only from the versions that are installed beside amldask.)"
#: Microsoft's base images have a Python, and no package.
STOCK = "mcr.microsoft.com/azureml/openmpi"
PULLING = ("acrPull", "acrPush", "contributor", "reader")
#: What the image of the registered environment holds, of what is installed.
REGISTERED = (
    "distributed",
    "adlfs",
    "lz4",
    "netcdf4",
    "numpy",
    "pandas",
    "pyarrow",
    "scipy",
    "xarray",
    "zarr",
)


class BuildFailed(Exception):
    """Its text ends the build's log."""


@setup
def images(azure):
    #: Folders of installed packages that builds take from. The first that has a fitting version is used.
    azure.index = list(sys.path)
    #: Whether conda stops at Anaconda's terms of service when it may use that company's channels.
    azure.anaconda_refuses = False
    #: By the hash of its definition, each image that this workspace has built.
    azure.images = {}
    #: Raise it to publish new base images under `latest`.
    azure.latest = 0


def image_for(azure, environment, log):
    """The folder of the environment's Python. A build writes the file `log`, and may raise BuildFailed."""
    with BUILDING:
        return build(azure, environment, log)


def build(azure, environment, log):
    base, conda = environment.get("image") or "", environment.get("condaFile")
    if not conda:  # Nothing can be pulled, so an image that is not the workspace's own is taken to hold Dask.
        if base.startswith(STOCK):
            return linked({})
        return (
            node_python().parents[1]
            if base == "example/amlhpc"
            else linked(resolve(["distributed"], sys.path))
        )
    pinned = re.search(r":(?!latest$)[^/]+$", base)
    key = digest(base, pinned is not None or azure.latest, conda)
    if key not in azure.images:
        with open(log, "a", buffering=1) as lines:
            print(
                f"Step 1/2 : FROM {base}\nStep 2/2 : RUN conda env create -f conda_dependencies.yml",
                file=lines,
            )
            try:
                check_registry(azure)
                chosen = solve(azure, yaml.safe_load(conda))
            except BuildFailed as error:
                print(f"{error}\nThe command 'conda env create' returned a non-zero code: 1", file=lines)
                raise
            azure.images[key] = linked(chosen)
            print(
                "Successfully installed",
                *(f"{name}-{each.version}" for name, each in chosen.items()),
                file=lines,
            )
    return azure.images[key]


@functools.cache
def node_python():
    """The Python of the registered environment: Dask and the data stack, without amldask or pip."""
    present = [name for name in REGISTERED if versions_of(name, tuple(sys.path))]
    return linked(resolve(present, sys.path)) / "bin" / "python"


def check_registry(azure):
    fields = azure.workspace["properties"]
    if fields.get("imageBuildCompute"):
        return
    for key in ("containerRegistry", "storageAccount"):
        found = azure.resources.get((fields.get(key) or "").lower(), {}).get("properties", {})
        if resources.is_closed(found):
            raise BuildFailed("denied: client with IP '192.0.2.1' is not allowed access.")


def pull_refusal(azure, environment, principal):
    """The error of nodes that cannot pull a built image from the workspace's registry, or None."""
    registry = azure.resources.get((azure.workspace["properties"].get("containerRegistry") or "").lower())
    if not registry or not environment.get("condaFile") or registry["properties"].get("adminUserEnabled"):
        return None
    for scope, who, role, _ in resources.assignments(azure):
        if (
            who == principal
            and role in PULLING
            and f"{registry['id']}/".lower().startswith(f"{scope}/".lower())
        ):
            return None
    return "Failed to pull Docker image: the compute could not authenticate with the registry."


def solve(azure, conda):
    channels = conda.get("channels") or []
    if azure.anaconda_refuses and ("defaults" in channels or "nodefaults" not in channels):
        raise BuildFailed(
            "CondaToSNonInteractiveError: Terms of Service have not been accepted for: defaults"
        )
    wanted = []
    for item in conda["dependencies"]:
        if isinstance(item, dict):
            wanted += [line for line in item["pip"] if not line.startswith("-")]
            continue
        name, version = re.fullmatch(r"(?:[\w-]+::)?([\w.-]+)\s*(.*)", item).groups()
        if name == "python":
            exact = re.fullmatch(r"=?=?(\d+(?:\.\d+)*).*", version)
            if not SpecifierSet(f"=={exact[1]}.*" if exact else version).contains(PYTHON, prereleases=True):
                raise BuildFailed(f"ResolvePackageNotFound: {item} (the stand-in has only Python {PYTHON})")
        elif name != "pip" and versions_of(name, tuple(azure.index)):  # Conda's versions are not checked.
            wanted.append(name)
    return resolve(wanted, azure.index)


class Package:
    """An installed distribution. Reading its metadata is slow, so that is done once."""

    def __init__(self, found):
        self.found, self.version = found, found.version
        self.requires = [Requirement(line) for line in found.requires or []]


@functools.cache
def versions_of(name, index):
    return [Package(each) for each in metadata.distributions(name=name, path=list(index)) if published(each)]


def published(found):
    """No index has a project that was installed from a folder here. Conda's packages only look like that."""
    from_conda = (found.read_text("INSTALLER") or "").strip() == "conda"
    return from_conda or '"dir_info"' not in (found.read_text("direct_url.json") or "")


def resolve(lines, index):
    """By name, a version of each package that these lines need, directly or not."""
    asked, chosen = {}, {}
    pending = [(Requirement(line), "The user requested", {""}) for line in lines]
    while pending:
        wanted, who, extras = pending.pop(0)
        name = canonicalize_name(wanted.name)
        applies = not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in extras)
        if not applies or (who, wanted) in asked.setdefault(name, []):
            continue
        asked[name].append((who, wanted))
        known = versions_of(name, tuple(index))
        fitting = [
            each
            for each in known
            if all(one.specifier.contains(each.version, prereleases=True) for _, one in asked[name])
        ]
        package = chosen[name] = next(iter(fitting), None)
        for each in package.requires if package else []:
            pending.append((each, f"{name} {package.version} depends on", {"", *wanted.extras}))
    for name in (name for name, package in chosen.items() if not package):
        causes = "".join(f"    {who} {one.name}{one.specifier}\n" for who, one in asked[name])
        if len(asked[name]) > 1 and versions_of(name, tuple(index)):
            raise BuildFailed(f"The conflict is caused by:\n{causes}ERROR: ResolutionImpossible\n{OFFLINE}")
        raise BuildFailed(f"ERROR: No matching distribution found for {asked[name][0][1]}\n{OFFLINE}")
    return dict(sorted(chosen.items()))


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def linked(packages):
    CACHE.mkdir(mode=0o700, exist_ok=True)
    if CACHE.lstat().st_uid != os.getuid():
        raise PermissionError(f"{CACHE} is somebody else's. Set TMPDIR.")
    records = [(each.version, each.found.read_text("RECORD")) for each in packages.values()]
    image = CACHE / digest(os.path.realpath(sys.executable), list(packages), records)
    if not image.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            venv.create(draft := Path(scratch, "image"), symlinks=True)
            site = next(draft.glob("lib/python*/site-packages"))
            for package in packages.values():
                install(package.found, site, draft / "bin")
            with suppress(OSError):  # Another process has built the same.
                draft.rename(image)
    return image


def install(found, site, programs):
    made = set()
    listed = found.files or []
    # A record from uv lists no bytecode, and each image would compile its own.
    sources = [file for file in listed if file.suffix == ".py" and file.parts[0] != ".."]
    for file in {*listed, *(Path(cache_from_source(file)) for file in sources)}:
        source, target = str(found.locate_file(file)), f"{site}/{file}"
        if file.parts[0] == ".." and file.parent.name == "bin":
            with suppress(FileNotFoundError):
                text = re.sub(rb"\A#!.*python.*", b"#!/usr/bin/env python", Path(source).read_bytes())
                (programs / file.name).write_bytes(text)
                (programs / file.name).chmod(0o755)
        elif file.parts[0] != "..":
            if file.parent not in made:
                made.add(file.parent)
                os.makedirs(site / file.parent, exist_ok=True)
            with suppress(FileNotFoundError):  # A record may list bytecode that was never written.
                try:
                    os.link(source, target)
                except FileExistsError:
                    pass
                except OSError:  # It is on another disk, or somebody else's.
                    shutil.copy2(source, target)
