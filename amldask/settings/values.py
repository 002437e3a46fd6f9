"""Parsers for single values. Each raises ValueError with what it expected."""

from __future__ import annotations

import ipaddress
import math
import re
from collections.abc import Mapping
from datetime import timedelta
from itertools import permutations
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple, get_args

NUMBER = r"(\d{1,15}(?:\.\d*)?|\.\d+)"
SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12} | {
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}
NODE_HOURS = "node-hours"
#: A hundred years. Timers and dates take no more.
LONGEST = 36500 * SECONDS["d"]
#: How a session's key reaches its nodes, or that it has none.
Tls = Literal["storage", "vault", "off"]


class Budget(NamedTuple):
    amount: float
    #: NODE_HOURS or a currency code.
    unit: str

    def __str__(self) -> str:
        return f"{self.amount:g} {self.unit}"


def is_off(value: Any) -> bool:
    return value is None or value is False or str(value).strip().lower() == "off"


def duration(value: Any) -> float | None:
    """Seconds, or None for `off`."""
    if is_off(value):
        return None
    if isinstance(value, float) and value > LONGEST:  # As it may be stored.
        return LONGEST
    text = str(value.total_seconds() if isinstance(value, timedelta) else value).strip().lower()
    valid = re.fullmatch(rf"{NUMBER}|({NUMBER}\s*[smhd]\s*)+", text)
    parts = re.findall(NUMBER + r"\s*([smhd]?)", text) if valid else []
    if not (seconds := sum(float(number) * SECONDS[unit] for number, unit in parts)):
        raise ValueError("give seconds above zero, a duration such as 90s, 30m, 8h or 2d, or off")
    if seconds > LONGEST:
        raise ValueError("give at most 36500d, or off")
    return seconds


def is_bare_and_short(value: Any) -> bool:
    """Whether a number of seconds with no unit is small enough to have been meant as hours or minutes."""
    return bool(re.fullmatch(NUMBER, text := str(value).strip())) and 0 < float(text) < 60


def tls(value: Any) -> Any:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "y", "t", "1"):
        return "vault"
    if word in ("false", "no", "n", "f", "0"):
        return "off"
    if word not in get_args(Tls):
        raise ValueError("give storage, vault or off")
    return word


def budget(value: Any) -> Budget | None:
    if is_off(value):
        return None
    if isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[0], float):  # As stored.
        return Budget(*value)
    match = re.fullmatch(NUMBER + r"\s*(node-hours?|[a-z]{3})", str(value).strip().lower())
    if not match or float(match[1]) == 0:
        raise ValueError("give an amount above zero with its unit, such as 40node-hours or 100USD, or off")
    return Budget(float(match[1]), NODE_HOURS if match[2].startswith("node-") else match[2].upper())


def count(value: Any) -> int:
    if isinstance(value, bool) or not re.fullmatch(r"[+-]?[0-9]{1,9}", str(value).strip()):
        raise ValueError("give a whole number")
    return int(value)


def count_or_auto(value: Any) -> int | None:
    if value is None or str(value).strip().lower() == "auto":
        return None
    if count(value) < 1:
        raise ValueError("give 1 or more, or auto")
    return count(value)


def switch_or_auto(value: Any) -> Any:
    return None if str(value).lower() == "auto" else value


def memory(value: Any) -> int | None:
    """Bytes, 0 for no limit, or None for an equal share of the node."""
    return _bytes(value, 10**7, "the size for one process with its unit, such as 4GiB")


def disk(value: Any) -> int | None:
    """Bytes, 0 for none, or None for the default."""
    return _bytes(value, 1000, "a size with its unit, such as 50GiB")


def _bytes(value: Any, least: int, wanted: str) -> int | None:
    text = str(value).strip().lower()
    if value is None or text == "auto":
        return None
    if is_off(value) or text == "0":
        return 0
    match = re.fullmatch(NUMBER + r"\s*([kmgt]i?)?b?", text)
    if not match or (size := int(float(match[1]) * BYTES[match[2] or ""])) < least:
        raise ValueError(f"give {wanted}, or auto or off")
    return size


def port(value: Any) -> int:
    if not 1 <= count(value) <= 65535:
        raise ValueError("give a port from 1 to 65535")
    return count(value)


def port_range(value: Any) -> tuple[int, int]:
    parts = list(value) if isinstance(value, list | tuple) else re.split(r"[:-]", str(value))
    try:
        first, last = map(port, parts)
    except ValueError:
        first = last = 0
    if not 1024 <= first <= last:
        raise ValueError("give FIRST:LAST between 1024 and 65535, such as 30000:30100")
    return first, last


def ip_address(value: Any) -> str:
    try:
        address = ipaddress.IPv4Address("127.0.0.1" if value == "localhost" else str(value))
    except ValueError:
        raise ValueError("give an IPv4 address, such as 10.0.1.4; nodes use no DNS") from None
    if address.is_unspecified or address.is_multicast:
        raise ValueError("give the one address that nodes can dial, such as 10.0.1.4")
    return str(address)


def scheduler_address(value: Any) -> str:
    match = re.fullmatch(r"(?:(tcp|tls)://)?([^:/]+):([0-9]+)/?", str(value).strip())
    if not match:
        raise ValueError("give tcp://IP:PORT, such as tcp://10.0.1.4:8786")
    return f"{match[1] or 'tcp'}://{ip_address(match[2])}:{port(match[3])}"


def name(value: Any) -> str:
    """A session or pool name. It becomes part of job names, filters and paths."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", str(value)):
        raise ValueError("Azure ML takes up to 64 letters, digits, - and _, starting with a letter or digit")
    return str(value)


def owner(value: Any) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.@+-]{1,128}", str(value)):
        raise ValueError("give up to 128 letters, digits and _ . @ + -, such as ada@example.org")
    return str(value)


def literal(value: Any) -> str:
    """Text that Azure ML passes on unchanged."""
    if isinstance(value, list | dict):
        raise ValueError("give plain text, in quotes if need be")
    text = str(value)
    for opener in ("${{", "$[["):
        if opener in text:
            raise ValueError(f"Azure ML would evaluate {opener}...; remove it")
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("it holds a NUL or bytes that are not UTF-8; remove them")
    return text


def lines(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(literal(item) for item in items if item is not None)


def pairs(value: Any) -> dict[str, str]:
    """A mapping, one KEY=VALUE, or a list of them."""
    if isinstance(value, Mapping):
        items = list(value.items())
    else:
        listed = value if isinstance(value, list | tuple) else [value]
        split = [str(item).partition("=") for item in listed if item is not None]
        if not all(key and equals for key, equals, _ in split) or any(isinstance(x, dict) for x in listed):
            # Any other word may be a value that has lost its key, and so a secret.
            names = [key for key, equals, _ in split if not equals and re.fullmatch(r"[A-Z][A-Z_]*\d?", key)]
            raise ValueError(f"{names[0]} has no value; give KEY=VALUE" if names else "give KEY=VALUE")
        items = [(key, item) for key, _, item in split]
    found = {}
    for key, item in items:
        try:
            if str(key) in found:
                raise ValueError("the key is given twice; keep one")
            found[literal(key)] = literal("" if item is None else item)
        except ValueError as error:
            raise ValueError(f"in {str(key)[:40]!r}, {error}") from None
    return found


def variables(value: Any) -> dict[str, str]:
    found = pairs(value)
    for key in found:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key):
            raise ValueError(f"{key!r} is no variable name; use letters, digits and _")
        reserved = key.startswith(("AZUREML_", "AZ_BATCH", "MSI_", "AMLDASK_NODE_"))
        if reserved or key in ("RANK", "NODE_RANK", "WORLD_SIZE", "DASK_SCHEDULER"):
            raise ValueError(f"{key} belongs to Azure ML, Dask or amldask; choose another name")
    return found


def tags(value: Any) -> dict[str, str]:
    found = pairs(value)
    for key, text in found.items():
        if key.lower().startswith("dask_"):
            raise ValueError(f"{key!r} starts with dask_, which marks amldask's own tags; rename it")
        if len(key) > 100 or len(text) > 1000:
            raise ValueError(f"shorten {key[:40]!r}: Azure ML allows 100 characters a key and 1,000 a value")
    if len(found) > 40:
        raise ValueError("give at most 40 tags")
    return found


def mounts(value: Any) -> dict[str, str]:
    found = pairs(value)
    if len(found) > 40:
        raise ValueError("give at most 40 places")
    for place in found:
        if not place.startswith("/") or not place.strip("/"):
            raise ValueError(f"{place!r} must be an absolute path on the node, such as /data")
    for first, second in permutations(found, 2):
        if PurePosixPath(second).is_relative_to(first):
            raise ValueError(f"{second!r} lies in {first!r}; choose separate places")
    return {place.rstrip("/"): source for place, source in found.items()}


def vm_size(value: Any) -> str:
    if not re.fullmatch(r"[A-Za-z][\w-]{0,79}", text := str(value).strip(), re.ASCII):
        raise ValueError("give a VM size, such as Standard_D8ds_v4")
    return text


def resources(value: Any) -> dict[str, float]:
    if not isinstance(value, Mapping):
        value = " ".join(lines(value)).replace(",", " ").split()
    try:
        found = {key: float(amount) for key, amount in pairs(value).items()}
    except ValueError:
        found = {"": 0}
    for key, amount in found.items():
        if not re.fullmatch(r"[\w.:/-]+", key) or not 0 <= amount < math.inf:
            raise ValueError('give NAME=NUMBER pairs, each name once, such as "GPU=1,licence=2"')
    return found
