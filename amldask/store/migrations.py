"""Brings a stored record to today's format, one step for each. Nothing is ever written in an earlier one."""

from __future__ import annotations

from typing import Any

#: The keys of a pool of format 2 that say what was asked for, and those that also say how things stand.
WANTED_2 = (
    *("settings", "spec", "adaptive", "one_node_jobs", "replace"),
    *("config_file", "price", "fallback"),
)
BOTH_2 = ("target", "deadline", "layout", "offers")


def upgraded(record: Any) -> Any:
    """Raises ValueError for what is no record."""
    try:
        if record.get("format") == 1:
            record = _from_1(record)
        if record.get("format") == 2:
            record = _from_2(record)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError("no record") from error
    return record


def _from_1(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no pools or settings, and its jobs had a flag in place of a state."""
    jobs = {}
    for name, job in record.get("jobs", {}).items():
        state = "final" if job.pop("final", False) else "ending" if job.get("reason") else "requested"
        whose = {key: job.get(key) or record[key] for key in ("session", "owner")}
        jobs[name] = job | whose | {"name": name, "state": state}
    scheduler = record.get("scheduler") or {}
    settings = None
    if scheduler and scheduler.get("own", True) and not record.get("ended"):  # So that it can be resumed.
        vault = {"values": {"tls": "vault"}, "sources": {"tls": "its record"}}
        settings = {"created": record.get("created", 0), **(vault if scheduler.get("key_url") else {})}
    is_running = bool(record.get("run")) and record["run"].get("exit_code") is None
    return {"settings": settings, "private": is_running, **record, "format": 2, "jobs": jobs}


def _from_2(record: dict[str, Any]) -> dict[str, Any]:
    """Format 2 had each pool in one piece, with flags in place of a phase."""
    pools = {key: _pool_from_2(pool) for key, pool in record.get("pools", {}).items()}
    scheduler = record.get("scheduler")
    if scheduler and scheduler["address"].startswith("tls"):  # The vault was the only way.
        scheduler = {"tls": "vault", **scheduler}
    return {**record, "format": 3, "pools": pools, "scheduler": scheduler}


def _pool_from_2(pool: dict[str, Any]) -> dict[str, Any]:
    wanted = {key: pool.pop(key) for key in WANTED_2 if key in pool}
    wanted |= {key: pool[key] for key in BOTH_2 if key in pool}
    ended = pool.pop("ended", None)
    flags = {"ended": ended, "asleep": pool.pop("asleep", False), "waking": pool.pop("waking", False)}
    phase = next((name for name, is_set in flags.items() if is_set), "active")
    pool.pop("decision", None)
    return {**pool, "wanted": wanted, "phase": phase, "end_detail": ended or ""}
