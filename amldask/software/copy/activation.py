"""Finds the variables that activating an environment sets, and tells them from the shell's others."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from amldask.errors import AmlDaskError
from amldask.settings.sensitive import is_secret

TIMEOUT = 60
#: All that the scripts see of the caller's shell, so that whatever else they leave set is their own.
INHERITED = ("HOME", "USER", "LOGNAME", "LANG", "PATH")
#: The shell's own, what scripts save for deactivation, and what nodes set for themselves.
NOT_COPIED = re.compile(
    r"_|(OLD)?PWD|SHLVL|PS1|PATH|PYTHON(PATH|HOME|USERBASE)|CONDA_PREFIX|VIRTUAL_ENV(_PROMPT)?"
    r"|AMLDASK_NODE_.*|_OLD_.*|_CONDA_SET_.*|.*CONDA_BACKUP.*"
)
#: What conda stores for a variable after `conda env config vars unset`.
UNSET = "***unset***"
SOURCING = 'for script; do . "$script" >/dev/null; done; /usr/bin/env -0'


class Activation(NamedTuple):
    variables: dict[str, str]
    #: The names of those that look like secrets, which are not among `variables`.
    withheld: list[str]


def activation(prefix: str, others: list[str]) -> Activation:
    """The variables of the environment at `prefix`, and those that the caller has from the `others`.

    The caller's value counts, since the shell or the program may have changed it after activation.
    """
    variables: dict[str, str] = {}
    for environment in [*others, prefix]:
        active = _is_active(environment)
        if not active and environment != prefix:
            continue
        for name, value in _set_by(environment).items():
            # Without activation, the caller's path may be another environment's. A search path also has
            # the shell's folders.
            own = name == "LD_LIBRARY_PATH" or (not active and environment in value)
            if name in os.environ and not own:
                variables[name] = os.environ[name]
            elif name in os.environ or not active:
                variables[name] = value
    withheld = sorted(name for name, value in variables.items() if is_secret(name, value))
    return Activation({name: variables[name] for name in sorted(variables.keys() - withheld)}, withheld)


def _is_active(prefix: str) -> bool:
    """Also where another is stacked on it, or where uv has put an overlay in its place."""
    named = [os.environ.get("CONDA_PREFIX", ""), os.environ.get("VIRTUAL_ENV", "")]
    if os.environ.get("UV_RUN_RECURSION_DEPTH"):
        named += map(os.path.dirname, os.get_exec_path())
    return os.path.realpath(prefix) in map(os.path.realpath, filter(None, named))


def _set_by(prefix: str) -> dict[str, str]:
    """What activation sets in a shell that has next to nothing, in conda's order."""
    variables: dict[str, str] = {}
    for file in sorted(Path(prefix, "etc/conda/env_vars.d").glob("*")):
        variables |= _declared(file)
    state = Path(prefix, "conda-meta/state")
    if state.is_file():
        variables |= _declared(state, "env_vars")
    variables = {name: value for name, value in variables.items() if value != UNSET}
    scripts = sorted(Path(prefix, "etc/conda/activate.d").glob("*.sh"))
    if Path(prefix, "pyvenv.cfg").is_file():
        scripts += filter(Path.is_file, (Path(prefix, "bin/activate"), Path(prefix, "bin/postactivate")))
    if scripts:
        shell = {name: os.environ[name] for name in INHERITED if name in os.environ}
        shell |= {"CONDA_PREFIX": prefix, "CONDA_DEFAULT_ENV": os.path.basename(prefix)}
        after = _sourced(scripts, shell | variables)
        variables = {
            name: value for name, value in after.items() if name in variables or shell.get(name) != value
        }
    return {name: value for name, value in variables.items() if not NOT_COPIED.fullmatch(name)}


def _declared(file: Path, key: str | None = None) -> dict[str, str]:
    try:
        document = json.loads(file.read_bytes().strip() or "{}")
        table = document.get(key, {}) if key else document
        return {name: str(value) for name, value in table.items()}
    except (OSError, ValueError, AttributeError):
        raise AmlDaskError(
            f"Cannot read the variables in {file}, which nodes need. Make it a readable JSON object, or "
            "remove it."
        ) from None


def _sourced(scripts: list[Path], variables: dict[str, str]) -> dict[str, str]:
    """The variables after these scripts. What they print is never shown, since it may hold a secret."""
    command = [shutil.which("bash") or "/bin/sh", "-c", SOURCING, "activate", *map(str, scripts)]
    quiet = subprocess.DEVNULL
    # Not a pipe, which a process that a script leaves running would keep open.
    with tempfile.TemporaryFile() as output:
        try:
            subprocess.run(command, env=variables, stdin=quiet, stdout=output, stderr=quiet, timeout=TIMEOUT)
            problem = "one of them ends the shell"
        except subprocess.TimeoutExpired:
            problem = f"they take more than {TIMEOUT} s"
        output.seek(0)
        lines = os.fsdecode(output.read()).split("\0")[:-1]
    if not lines:
        raise AmlDaskError(
            f"Cannot tell which variables the activation scripts in {scripts[0].parent} set: {problem}. Make "
            "each work in a new shell that has no terminal and none of your variables."
        )
    return {name: value for name, _, value in (line.partition("=") for line in lines)}
