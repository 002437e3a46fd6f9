"""Gets a node ready for its workers: software, scratch space, mounts, GPUs and the fork server."""

from __future__ import annotations

import importlib
import os
import re
import site
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from importlib import metadata
from itertools import takewhile

from . import dask_internals
from .messages import ExitReason, Spec

OPEN_FILES = 65536


class Stop(Exception):
    """Ends the node. A non-zero code fails the whole job, so it is only for a node that cannot start."""

    def __init__(self, detail: str, code: int = 0, reason: ExitReason | None = None) -> None:
        super().__init__(detail)
        self.code = code
        self.reason: ExitReason = reason or ("failure" if code else "scheduler")


def log(message: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), "amldask:", message, flush=True)


def unmet(requirements: list[str]) -> dict[str, str]:
    """Each requirement that this Python does not meet, with what it has instead."""
    try:
        from packaging.requirements import Requirement
    except ImportError:
        return dict.fromkeys(requirements, "none")
    found = {}
    for text in requirements:
        wanted = Requirement(text)
        if wanted.marker is None or wanted.marker.evaluate():
            try:
                have = metadata.version(wanted.name)
            except metadata.PackageNotFoundError:
                have = "none"
            if have == "none" or not wanted.specifier.contains(have, prereleases=True):
                found[text] = have
    return found


def install(requirements: list[str], options: list[str]) -> bool:
    log("installing " + " ".join(re.split(r"@|://", text)[0].strip() for text in requirements))  # No URL.
    words = [word for option in options for word in option.split(None, 1)]
    command = [sys.executable, "-m", "pip", "install", "--no-input", "--disable-pip-version-check", *words]
    # Debian's Python refuses pip otherwise, to protect a system that here is a throwaway container.
    code = subprocess.call(command + requirements, env={"PIP_BREAK_SYSTEM_PACKAGES": "1", **os.environ})
    if site.ENABLE_USER_SITE and site.getusersitepackages() not in sys.path:
        sys.path.insert(0, site.getusersitepackages())  # pip may have created it just now.
    importlib.invalidate_caches()
    return code == 0


def check_python_range(allowed: str | None) -> None:
    """Stops unless this Python is one that the script's header allows."""
    version = ".".join(map(str, sys.version_info[:3]))
    with suppress(ImportError):  # Then the node has no Dask either, and says that.
        from packaging.specifiers import SpecifierSet

        if not SpecifierSet(allowed or "").contains(version):
            raise Stop(
                f"The script's header asks for Python {allowed}, and the node has {version}. Use an "
                "environment that matches, or leave out --environment to have one built.",
                1,
            )


def check_software(spec: Spec) -> str:
    """Stops if the node cannot work with its scheduler. Returns a warning about lesser differences."""
    wanted = spec["required"] + spec["advised"]
    python = f"{sys.version_info[0]}.{sys.version_info[1]}"
    wrong_python = spec["python"] not in (None, python)
    check_python_range(spec["requires_python"])
    lacking = unmet(wanted)
    if installing := bool(lacking and spec["install"] and not wrong_python):
        # A locked version comes with its file, or pip would look for it in an index.
        files = [text for text in wanted if " @ " in text and text not in lacking]
        names = {text.partition("==")[0] for text in lacking}
        lacking.update({text: "another" for text in files if text.partition(" @ ")[0] in names})
        needed = [text for text in lacking if text in spec["required"]]
        # pip installs all or nothing, and an advised version that no index has must not cost the node.
        if not install(list(lacking), spec["pip_options"]) and 0 < len(needed) < len(lacking):
            install(needed, spec["pip_options"])
        lacking = unmet(wanted)
    overruled = unmet(spec["overruled"])
    differences = [f"{text} (the node has {have})" for text, have in {**lacking, **overruled}.items()]
    if wrong_python:
        differences.insert(0, f"Python {spec['python']} (the node has {python})")
    if not differences:
        return ""
    remedy = "Use an environment that matches, or leave out --environment to have one built."
    if not lacking and not wrong_python:
        remedy = "Data may not pass between the two. Drop that version from --pip, or install it locally too."
    elif installing:
        remedy = "pip could not install that; `amldask logs --node 0` shows why. " + remedy
    elif not wrong_python:
        remedy += " Or pass --install-at-boot."
    message = f"The session needs {', '.join(differences)}. {remedy}"
    if wrong_python or lacking.keys() & set(spec["required"]):
        raise Stop(message, 1)
    log(message)
    return message


def make_scratch(chosen: str | None, prefix: str) -> str:
    """This node's own folder. The job's working folder is on the large disk but may be read-only."""
    places = (
        [os.path.abspath(os.path.expanduser(chosen))]
        if chosen
        else [os.environ.get("AZUREML_CR_EXECUTION_WORKING_DIR_PATH"), tempfile.gettempdir()]
    )
    problem = ""
    for place in filter(None, places):
        try:
            os.makedirs(place, exist_ok=True)
            return tempfile.mkdtemp(prefix=prefix, dir=place)
        except OSError as error:
            problem = f"{place} ({'not a folder' if isinstance(error, FileExistsError) else error.strerror})"
    raise Stop(f"Cannot keep scratch data in {problem}. Set local_directory to a writable folder.", 1)


def raise_open_files() -> None:
    """The usual 1,024 are too few for a large cluster's connections, or for a dataset of many files."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def link_mounts(mounts: dict[str, str | None], setting: str) -> None:
    """Azure ML mounts each input and output at a path of its choosing, which the entrypoint passes on."""
    for index, (place, folder) in enumerate(mounts.items()):
        source = folder or os.environ.get(f"AMLDASK_NODE_{setting[:-1].upper()}_{index}", "")
        try:
            if folder and setting == "outputs":
                os.makedirs(folder, exist_ok=True)
            os.stat(source)
            if os.path.exists(place):
                if os.path.samefile(place, source):  # Local nodes share one machine.
                    continue
                raise Stop(
                    f"Cannot mount data at {place}, which exists. Choose another place in {setting}.", 1
                )
            os.makedirs(os.path.dirname(place), exist_ok=True)
            os.symlink(source, f"{place}.{os.getpid()}")
            os.replace(f"{place}.{os.getpid()}", place)
        except OSError as error:
            raise Stop(f"Cannot mount data at {place}: {error}. Check the {setting} setting.", 1) from None


def visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        items = (item.strip() for item in listed.split(","))  # CUDA stops at the first that is no device.
        return list(takewhile(lambda item: item.isdigit() or item.startswith(("GPU-", "MIG-")), items))
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def start_fork_server(shared: list[str]) -> None:
    """Starts Python's fork server as a copy of this process, which has imported Dask and has no thread yet.

    Started the usual way it would import Dask again. Workers also share the modules named in `shared`.
    """
    from multiprocessing import forkserver, resource_tracker, util

    def fork(python: str, arguments: list[str], kept: list[int]) -> int:
        if pid := os.fork():
            return pid
        try:
            util.spawnv_passfds = usual
            forkserver._forkserver.__init__()  # type: ignore[misc]
            for descriptor in set(range(3, 256)) - set(kept):
                os.closerange(descriptor, descriptor + 1)  # It must see the launcher's end of its pipe close.
            program, *sys.argv[1:] = arguments[arguments.index("-c") + 1 :]
            exec(program, {})
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)

    dask_internals.keep_fork_server_modules()
    if len(tempfile.gettempdir()) > 60:
        tempfile.tempdir = "/tmp"  # The path of the fork server's socket may not pass 107 bytes.
    forkserver.set_forkserver_preload(["distributed", *shared])
    resource_tracker.ensure_running()
    usual, util.spawnv_passfds = util.spawnv_passfds, fork  # type: ignore[assignment]
    try:
        forkserver.ensure_running()
    finally:
        util.spawnv_passfds = usual
