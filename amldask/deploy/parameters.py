"""Reads a parameter file for infra/amlhpc_simple.bicep, and refuses what Azure would refuse halfway."""

from __future__ import annotations

import ipaddress
import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from amldask.assets import asset_folder
from amldask.backends.azure.arm import Json, resource_pattern
from amldask.deploy.rules import checked_ports, table
from amldask.errors import AmlDaskError, suggestion
from amldask.settings.files import read_json
from amldask.settings.tags import LIFETIME_TAG, ceilings_of

SHIPPED = ("sample", "hardened", "landing-zone")
TYPES = {"string": "str", "int": "int", "bool": "bool", "array": "list", "object": "dict"}
#: The parameters that amldask can pass on without knowing their value.
MAY_BE_REFERENCES = ("loginSshPublicKey", "loginUserObjectId")
RESOURCE_IDS = {
    ("logAnalyticsResourceId",): "Microsoft.OperationalInsights/workspaces",
    ("keyVault", "sessionKeysVaultResourceId"): "Microsoft.KeyVault/vaults",
    ("existingNetwork", "dnsZonesResourceGroupId"): "",
}
PINNED = (
    r"amldask(\[[\w,-]+\])?\s*(==\s*\d[\w.+!]*|@\s*"
    r"(?P<url>https://\S+\.whl(#\S+)?|https://\S+#sha256=\w{64}|git\+https://\S+@[0-9a-f]{40}))"
)


@dataclass(frozen=True)
class Reference:
    """A value that Azure takes from a Key Vault when it deploys."""

    source: Json


@cache
def template() -> Json:
    return dict(json.loads((asset_folder("infra") / "amlhpc_simple.json").read_text("utf-8")))


def load_parameters(file: str | None, name: str | None) -> Json:
    """The value of every parameter: `name`, else the file's, else the template's default."""
    given = _read(file) if file else {}
    declared = template()["parameters"]
    values = {key: each["defaultValue"] for key, each in declared.items() if "defaultValue" in each}
    spellings = {key.lower(): key for key in declared}  # ARM ignores their case.
    values |= {spellings.get(key.lower(), key): value for key, value in _without_nulls(given).items()}
    if name is not None:
        values["name"] = name
    if "name" not in values:
        raise AmlDaskError("The workspace needs a name. Pass --name, or a --parameters file that has one.")
    values.setdefault("ports", table()["ports"])
    try:
        known = {key: _known(key, value) for key, value in values.items()}
        check_type(
            known, {"type": "object", "properties": declared, "additionalProperties": False}, template()
        )
        _check_meaning(known)
        _check_ssh_key(values)
    except AmlDaskError as error:
        raise AmlDaskError(f"{file or 'Parameters'}: {error}") from None
    values["privateNetwork"] |= values["privateDependencies"] or "existingNetwork" in values
    return values


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _known(key: str, value: Any) -> Any:
    if isinstance(value, Reference) and key not in MAY_BE_REFERENCES:
        raise AmlDaskError(
            f"{key} is a Key Vault reference, but amldask must know it to plan the deployment. Give its "
            f"value; only {' and '.join(MAY_BE_REFERENCES)} can be references."
        )
    return "" if isinstance(value, Reference) else value


def _read(file: str) -> Json:
    path, infra = Path(file.removeprefix("@")).expanduser(), asset_folder("infra")
    if file in SHIPPED and not path.is_file():
        path = infra / f"{file}.parameters.json"
    document = _compiled(path) if path.suffix == ".bicepparam" else read_json(path)
    # Like az, this takes the parameters with or without their wrapper.
    bare = {key: entry for key, entry in document.items() if key not in ("$schema", "contentVersion")}
    entries = next((entry for key, entry in bare.items() if key.lower() == "parameters"), bare)
    if not isinstance(entries, dict):
        raise AmlDaskError(
            f'{path}: "parameters" is no object. Start from {infra / "sample.parameters.json"}.'
        )
    if len({key.lower() for key in entries}) < len(entries):
        raise AmlDaskError(f"{path} gives a parameter twice, in different capitals. Delete one.")
    return {key: _value(entry, f"{path}: write the parameter {key}") for key, entry in entries.items()}


def _value(entry: Any, advice: str) -> Any:
    match entry:
        case {"value": value}:
            return value
        case {"reference": {"keyVault": {"id": str()}, "secretName": str()} as source}:
            return Reference(source)
    raise AmlDaskError(
        f'{advice} as {{"value": ...}}, or as a Key Vault "reference" with keyVault.id and secretName.'
    )


def _compiled(path: Path) -> Json:
    if not path.is_file():
        raise AmlDaskError(f"Cannot read {path}: no such file. Check the path.")
    # The second place is where `az bicep install` puts it.
    compiler = shutil.which("bicep") or shutil.which("bicep", path=str(Path.home() / ".azure" / "bin"))
    if not compiler:
        raise AmlDaskError(
            f"Reading {path} takes the Bicep compiler, which is not on PATH. Install it, or pass a JSON "
            f"parameter file, or one of the names {', '.join(SHIPPED)}."
        )
    command = [compiler, "build-params", str(path.absolute()), "--stdout"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=300)
    except subprocess.TimeoutExpired:
        raise AmlDaskError(
            f"Bicep did not compile {path} in 5 minutes. Pass a JSON parameter file."
        ) from None
    if done.returncode:
        raise AmlDaskError(f"Bicep cannot compile {path}:\n{done.stderr.strip()}")
    return dict(json.loads(json.loads(done.stdout)["parametersJson"]))


def check_type(value: Any, kind: Json, within: Json, path: str = "") -> None:
    """Checks a value against a type of the compiled template `within`."""
    if "$ref" in kind:
        kind = within["definitions"][kind["$ref"].rpartition("/")[2]] | kind
    if value is None:
        if not kind.get("nullable"):
            raise AmlDaskError(f"{path} is required. Give it a value.")
        return
    if type(value).__name__ != TYPES[kind["type"]]:
        raise AmlDaskError(f"{path} must be of type {kind['type']}, not {value!r:.60}.")
    if value not in kind.get("allowedValues", [value]):
        raise AmlDaskError(f"{path} must be one of {', '.join(kind['allowedValues'])}, not {value!r:.60}.")
    size, bound, what = (
        (value, "Value", "") if isinstance(value, int) else (len(value), "Length", "the length of ")
    )
    if size < kind.get("min" + bound, size):
        raise AmlDaskError(f"{what}{path} must be at least {kind['min' + bound]}, not {size}.")
    if size > kind.get("max" + bound, size):
        raise AmlDaskError(f"{what}{path} must be at most {kind['max' + bound]}, not {size}.")
    if "items" in kind:
        for index, item in enumerate(value):
            check_type(item, kind["items"], within, f"{path}[{index}]")
    fields = kind.get("properties", {})
    if kind.get("additionalProperties") is False:
        for key in value.keys() - fields.keys():
            hint = suggestion(key, fields) or f" It takes {', '.join(fields)}."
            raise AmlDaskError(f"{path or 'the template'} has no parameter {key!r}.{hint}")
    for key, field in fields.items():
        check_type(value.get(key), field, within, f"{path}.{key}".lstrip("."))


def _check_meaning(values: Json) -> None:
    if not re.fullmatch(r"[a-z0-9]+", values["name"]):
        raise AmlDaskError(f"the name {values['name']!r} names a storage account too. Use only a-z and 0-9.")
    checked_ports(values["ports"], "Correct the parameter ports.")
    _check_prefixes(values["prefixes"])
    names = [cluster["name"].lower() for cluster in values["clusters"]]
    for name in names:
        if not re.fullmatch(r"[a-z][a-z0-9-]*[a-z0-9]", name) or names.count(name) > 1:
            raise AmlDaskError(
                f"{name!r} cannot name a cluster. Use each name once: a letter, then letters, digits or -."
            )
    tags = [value for each in (values, *values["clusters"]) for value in each.get("tags", {}).values()]
    if not all(isinstance(value, str) for value in tags):
        raise AmlDaskError("the value of each tag must be text. Put it in quotes.")
    ceilings_of(values.get("tags", {}))
    try:
        ceilings_of({LIFETIME_TAG: values["ceilings"].get("maxLifetime", "off")})
    except AmlDaskError:
        raise AmlDaskError(
            "ceilings.maxLifetime is no duration. Give one with its unit, such as 8h, or off."
        ) from None
    if not re.fullmatch(
        r"([0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})?", values["loginUserObjectId"]
    ):
        raise AmlDaskError(
            "loginUserObjectId is no object ID. `az ad user show --id NAME --query id` prints it."
        )
    for path, kind in RESOURCE_IDS.items():
        text = values[path[0]] if len(path) == 1 else values.get(path[0], {}).get(path[1])
        if (text or len(path) > 1 and text == "") and not re.fullmatch(resource_pattern(kind), text):
            example = "/subscriptions/ID/resourceGroups/GROUP" + (kind and f"/providers/{kind}/NAME")
            raise AmlDaskError(f"{'.'.join(path)} is no resource ID. Give one such as {example}.")
    for key, text in values.get("existingNetwork", {}).items():
        if key != "dnsZonesResourceGroupId" and not re.fullmatch(r"[\w().-]+", text):
            raise AmlDaskError(
                f"existingNetwork.{key} is {text!r:.60}. Give the name alone: letters, digits and _.-()."
            )
    if values.get("tls") == "storage" and "sessionKeysVaultResourceId" in values["keyVault"]:
        raise AmlDaskError(
            "tls is storage, so no keys would go to keyVault.sessionKeysVaultResourceId. Leave one out."
        )
    if "loginSoftware" in values:
        _check_software(**values["loginSoftware"])


def _check_software(requirement: str, indexUrl: str = "") -> None:
    if re.search(r"://[^/]*@|\?", f"{requirement} {indexUrl}".replace(" ", "/")):
        raise AmlDaskError(
            "loginSoftware has a password or a query in a URL, which every Reader of the instance could see. "
            "Name a source that the network reaches without one."
        )
    if not (pinned := re.fullmatch(PINNED, requirement)):
        raise AmlDaskError(
            "loginSoftware.requirement is not one version of amldask. Give amldask==VERSION, "
            "amldask @ https://HOST/FILE.whl, or amldask @ git+https://HOST/REPOSITORY@COMMIT."
        )
    if (indexUrl or not pinned["url"]) and not re.fullmatch(r"https://\S+", indexUrl):
        raise AmlDaskError(
            "loginSoftware.indexUrl must be the https URL of your package index: on a public one, the name "
            "amldask may be a stranger's."
        )


def _check_ssh_key(values: Json) -> None:
    key = values["loginSshPublicKey"]
    if values["enableLoginSsh"] and not (isinstance(key, Reference) or key.startswith(("ssh-", "ecdsa-"))):
        raise AmlDaskError("enableLoginSsh needs loginSshPublicKey. Give the text of a .pub file.")


def _check_prefixes(texts: Json) -> None:
    prefixes = {}
    for key, text in texts.items():
        try:
            prefixes[key] = ipaddress.IPv4Network(text)
        except ValueError as error:
            raise AmlDaskError(
                f"prefixes.{key} is malformed ({error}). Give one such as 10.0.1.0/24."
            ) from None
        if prefixes[key].prefixlen > 29:
            raise AmlDaskError(f"prefixes.{key} ({text}) is too small for Azure. Give a /29 or larger.")
    for key in ("cluster", "anf"):
        if not prefixes[key].subnet_of(prefixes["virtualNetwork"]):
            raise AmlDaskError(
                f"prefixes.{key} ({texts[key]}) is outside {texts['virtualNetwork']}. Move it in."
            )
    if prefixes["cluster"].overlaps(prefixes["anf"]):
        raise AmlDaskError(f"the subnets {texts['cluster']} and {texts['anf']} overlap. Move one of them.")
