"""`dask-scheduler-up`, `dask-up` and `dask-down`, with the flags, output and exit codes of amlhpc 0.7.0.

As there, the text "None" stands for no value, and an error goes to stdout with exit code 255.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from amldask.cli.command import spare_the_collector
from amldask.cli.output import say, show
from amldask.errors import AmlDaskError, require_linux
from amldask.model.spec import new_session_name
from amldask.settings import load_settings, values

#: Seconds for a scheduler that a script has only just put in the background.
SCHEDULER_TIMEOUT = 15


@contextmanager
def _failing_as_amlhpc() -> Iterator[None]:
    spare_the_collector()
    try:
        yield
    except AmlDaskError as error:
        show(error)
        sys.exit(255)
    except KeyboardInterrupt:
        sys.exit(130)


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> Any:
    given = vars(parser.parse_args(argv))
    return argparse.Namespace(**{key: None if value == "None" else value for key, value in given.items()})


def dask_scheduler_up(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("dask-scheduler-up", description="Run a scheduler in the foreground.")
    parser.add_argument("--host", help="the private IP to bind (default: this ComputeInstance's)")
    parser.add_argument("--port", type=int, default=8786, help="the scheduler's port (default: 8786)")
    parser.add_argument("--dashboard-port", type=int, help="the dashboard's port on loopback (default: 8787)")
    args = _parse(parser, argv)

    from amldask.session import addresses, start
    from amldask.session.lookup import Lookup
    from amldask.session.session import Session

    def announce(session: Session) -> None:
        own = session.record and session.record.scheduler
        print(f"scheduler address (use for dask-up --scheduler and Client): {session.client.shown_address}")
        print(f"dashboard: http://{addresses.LOOPBACK}:{own and own.dashboard_port}", flush=True)

    with _failing_as_amlhpc():
        require_linux("dask-scheduler-up")
        given = {**vars(args), "session": new_session_name()}
        try:
            lookup = Lookup(load_settings(**given))
        except AmlDaskError:  # amlhpc's needs no workspace. Any other mistake is raised again here.
            lookup = Lookup(load_settings(**given, backend="local"))
        host = lookup.settings.host
        if host is None and lookup.workspace is None:
            with suppress(AmlDaskError):
                host = addresses.only_private_address() if addresses.on_compute_instance() else None
        start.become_scheduler(lookup, host, say, announce, tidy=False)


def dask_up(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("dask-up", description="Add one job of workers to a scheduler.")
    add = parser.add_argument
    add("-p", "--pool", required=True, help="the AmlCompute cluster")
    add("-s", "--scheduler", required=True, help="the scheduler, as tcp://IP:PORT")
    add("--session", help="the name by which dask-down finds the job (default: a new one)")
    add("-N", "--nodes", type=int, default=1, help="nodes in the job (default: 1)")
    add("--nworkers", type=int, default=1, help="processes on each node (default: 1)")
    add("--nthreads", type=int, default=0, help="threads in each process (default: 0, the cores shared out)")
    add("--worker-ports", default="30000:30100", help="ports for workers and nannies (default: 30000:30100)")
    add("--resources", help='Dask resources of each worker, such as "GPU=1"')
    add("--lifetime", help="seconds after which the job ends (default: none)")
    add(
        "--environment",
        default="amlhpc-ubuntu2204@latest",
        help="the Azure ML environment (default: %(default)s)",
    )
    add(
        "--distributed-version", help="the Dask that nodes install if they lack it (default: the scheduler's)"
    )
    add("-v", "--verbose", action="count", default=0, help="print the settings")
    args = _parse(parser, argv)

    from amldask.concurrency import wait_until
    from amldask.control.client import SchedulerClient
    from amldask.model.spec import Software
    from amldask.session.lookup import Lookup
    from amldask.session.scale import Scaling
    from amldask.software.image.image import DASK

    def as_amlhpc(software: Software) -> Software:
        """It installs Dask at boot and nothing else, and takes whichever Python the image has."""
        pins = [line for line in software.required if line.partition("==")[0] in DASK]
        if args.distributed_version:
            pins = [f"{name}=={args.distributed_version}" for name in DASK]
        elif args.verbose:
            print(f"scheduler distributed version: {pins[-1].partition('==')[2]}")
        if args.verbose:
            labels = (
                "pool (partition)",
                "scheduler",
                "nodes",
                "workers per node",
                "worker port range",
                "environment",
            )
            shown = (
                args.pool,
                args.scheduler,
                args.nodes,
                args.nworkers,
                args.worker_ports,
                args.environment,
            )
            print(*(f"{label + ':':20}{value}" for label, value in zip(labels, shown, strict=True)), sep="\n")
        return Software(None, pins, [], [])

    with _failing_as_amlhpc():
        require_linux("dask-up")
        if not str(args.scheduler).startswith("tcp://"):
            raise AmlDaskError("Invalid: --scheduler must be a tcp:// address, e.g. tcp://10.0.1.4:8786")
        if args.session is None:
            args.session = new_session_name()
            if args.verbose:
                print(f"generated session id: {args.session}")
        given = {
            key: value for key, value in vars(args).items() if key not in ("verbose", "distributed_version")
        }
        if values.is_bare_and_short(args.lifetime):  # Seconds, as in amlhpc.
            given["lifetime"] = f"{args.lifetime}s"
        settings = load_settings(**{**given, "nthreads": args.nthreads or "auto"}, install_at_boot=True)
        scaling = Scaling(settings.model_copy(update={"at_least": None}), say, as_one_job=as_amlhpc)
        wait_until(SchedulerClient(str(settings.scheduler)).listening, SCHEDULER_TIMEOUT)
        scaling.open_session(Lookup(settings))
        print(scaling.added.submitted[0], args.session, args.pool, args.nodes, sep="\t")


def dask_down(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "dask-down", description="Cancel the jobs of a session; the scheduler stays."
    )
    parser.add_argument("--session", required=True, help="the session whose jobs to cancel")
    parser.add_argument("-v", "--verbose", action="count", default=0, help="name each job's pool")
    args = parser.parse_args(argv)

    from amldask.session import stop
    from amldask.session.lookup import Lookup

    with _failing_as_amlhpc():
        lookup = Lookup(load_settings())
        jobs, outcome = stop.end_tagged(lookup.named(args.session))
        if not jobs:
            raise AmlDaskError(f"no active worker pools found for session '{args.session}'")
        for job in jobs:
            if args.verbose:
                show(f"cancelling {job.name} (pool {job.pool})")
            if job.name not in outcome.refused:
                print(job.name, "cancelled", sep="\t")
        if complaint := outcome.complaint(waited=False):
            raise AmlDaskError(complaint)
        print(f"requested cancel for {len(jobs)} pool(s); nodes will scale down after their idle timeout")
