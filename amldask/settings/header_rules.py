"""What a script's `[tool.amldask]` may set.

A script is passed from hand to hand. So it describes its own job, and whoever runs it keeps the choice of
where that runs, as whom, how it is protected and the most that it may cost.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from amldask.errors import AmlDaskError
from amldask.settings.model import LIMIT_KEYS, PoolSettings
from amldask.settings.sensitive import is_secret

#: They choose the compute. A flag outranks them as it does the file's, where two flags would conflict.
COMPUTE_KEYS = ("pool", "vm_size", "spot")
#: The network's rules are made for the ports, and the folder is on the machine of whoever runs the script.
NOT_THE_JOBS = ("worker_ports", "keep_directory")
JOB_KEYS = {*PoolSettings.model_fields, *LIMIT_KEYS, *COMPUTE_KEYS, "tls", "code"}.difference(NOT_THE_JOBS)
#: Variables that would do what a forbidden key does, for a scheduler or for nodes.
GUARDED_VARIABLES = re.compile(
    r"(?i)(AMLDASK|AMLHPC|ARM)_.*|CI_(NAME|WORKSPACE|RESOURCE_GROUP)|SUBSCRIPTION|DEFAULT_IDENTITY_CLIENT_ID"
    r"|AZURE_(CLIENT|TENANT|AUTHORITY|FEDERATED|CONFIG|USERNAME).*"
    r"|DASK_DISTRIBUTED__COMM__(TLS|REQUIRE|DEFAULT).*|DASK_INTERNAL_INHERIT_CONFIG"
)


def refuse_key(key: str, origin: str) -> None:
    """For a key of amldask.yaml that is not in `JOB_KEYS`."""
    if key == "pools":
        raise AmlDaskError(f"{origin}: a script has one pool. Give its name as `pool`, beside its settings.")
    raise AmlDaskError(
        f"{origin}: a script cannot set {key}, which is for whoever runs it. Move that to amldask.yaml."
    )


def permitted(
    header: Mapping[str, Any], file: Mapping[str, Any], origins: Mapping[str, str], script: Path
) -> dict[str, Any]:
    """The header's parsed values that are to stand over the file's. It raises for one that may not."""
    values = dict(header)
    for name, value in values.get("env", {}).items():
        if GUARDED_VARIABLES.fullmatch(name) or is_secret(name, value):
            raise AmlDaskError(
                f"{origins['env']}: a script cannot set {name}, which is a secret or steers the sign-in, TLS "
                "or amldask itself. Give it with --env."
            )
    if values.get("tls") == "off" or (values.get("tls") == "storage" and file.get("tls") == "vault"):
        raise AmlDaskError(
            f"{origins['tls']}: a script cannot turn TLS off or weaken it. Remove that line; whoever runs "
            f"the script can give --tls {values['tls']}."
        )
    if values.get("tls") == "storage" and "tls" not in file:
        del values["tls"]  # It is the default, unless the workspace names a vault, and that must hold.
    if "budget" in values and file.get("budget"):
        _refuse_higher_budget(values["budget"], file["budget"], origins["budget"])
    if "code" in values:
        _refuse_far_folder(values["code"], script, origins["code"])
    return values


def _refuse_higher_budget(asked: Any, allowed: Any, origin: str) -> None:
    if not asked or asked.unit != allowed.unit or asked.amount > allowed.amount:
        raise AmlDaskError(
            f"{origin}: a script can only lower the budget of amldask.yaml, {allowed}, and in that unit. It "
            f"asks for {asked or 'none'}. Change one of them, or choose with --budget."
        )


def _refuse_far_folder(folder: Path, script: Path, origin: str) -> None:
    """It is uploaded, where others can read it."""
    allowed = (script.resolve().parent, Path.cwd())
    if not any(folder.resolve().is_relative_to(place) for place in allowed):
        raise AmlDaskError(
            f"{origin}: a script cannot send {folder}, which is outside its own folder and your working "
            "folder. Give that with --code."
        )
