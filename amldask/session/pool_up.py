"""Brings a pool to a size: checks, says what is being bought, records, submits, and then waits."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import Any

from amldask.backends.base import Cluster, Instance, Job
from amldask.checks import preflight
from amldask.errors import AmlDaskError, BackendError
from amldask.node.layout import Layout, split_node
from amldask.planning.job import JobSpec, new_job_name
from amldask.planning.render import render_job
from amldask.planning.sizes import jobs_to_drop
from amldask.planning.words import count, duration, shape
from amldask.pools import code, describe, jobs, record
from amldask.pools.messages import Message, PoolPlan
from amldask.pools.record import JobRecord, Record
from amldask.session import Say, down
from amldask.session.finding import Finder
from amldask.session.scheduler_up import LOCAL_NOTICE, opened
from amldask.session.session import Session, Survey
from amldask.settings import Settings
from amldask.settings.layers import flag
from amldask.settings.model import NodeSettings


class Receipt(Message):
    """What an order has made so far. It is filled in before each step, so that any of them can be undone."""

    session: str = ""
    pool: str = ""
    #: The pool's size, or its minimum if it scales with the work.
    nodes: int = 0
    at_least: int | None = None
    adaptive: bool = False
    jobs: list[str] = []
    submitted: list[str] = []
    started_scheduler: bool = False
    started_pool: bool = False


class Order:
    """One request for a pool.

    With `add` the nodes come on top of what the pool has, in a job of their own with their own settings.
    `workers` gives nodes, min_nodes or max_nodes in workers, to be rounded to whole nodes.
    """

    def __init__(
        self,
        finder: Finder,
        say: Say,
        *,
        least: int = 1,
        workers: Mapping[str, int] | None = None,
        add: bool = False,
        adjust: Callable[[JobSpec], JobSpec] = lambda job: job,
    ) -> None:
        self.finder, self.settings, self._say = finder, finder.settings, say
        self.least, self.workers, self.add, self.adjust = least, workers, add, adjust
        self.receipt = Receipt(pool=self.settings.pool)
        self.session: Session
        self.job: JobSpec
        self.bundles: list[code.Bundle] = []
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        """Checks run again once the scheduler is up, and should not repeat themselves."""
        if message not in self._said:
            self._said.add(message)
            self._say(message)

    def place(self) -> None:
        """Returns when the jobs are submitted."""
        preflight.check_size(self.settings, self.least)
        describe.lifetime(self.settings)
        if self.settings.code:
            self.bundles.append(code.pack_folder(self.settings.code))
        with opened(self.finder, self.say, self._rehearse) as (self.session, started):
            self.receipt.session, self.receipt.started_scheduler = self.session.name, started
            self._announce_backend()
            try:
                self._place()
            except AmlDaskError:
                if started and not self.receipt.submitted:
                    down.stop_unused(self.session)
                raise

    def _rehearse(self, session: Session) -> None:
        """Finds every mistake that can be found before a scheduler is started."""
        self.session = session
        self._announce_backend()
        self._resolve_size(None)
        preflight.check_budget(self.settings.budget, self.cluster)
        self._check(have=0, layout=self._layout(None), tls=self.settings.tls)
        render_job(describe.describe(self.settings, session.name, "tcp://127.0.0.1:8786", gpu=self.gpu))

    def _announce_backend(self) -> None:
        if self.local:
            self.say(LOCAL_NOTICE)

    @property
    def local(self) -> bool:
        return self.session.backend.workspace is None

    @cached_property
    def compute(self) -> tuple[Cluster, Instance | None]:
        backend = self.session.backend
        asks: list[Callable[[], Any]] = [lambda: backend.cluster(self.settings.pool), backend.this_instance]
        cluster, instance = jobs.side_by_side(lambda ask: ask(), asks)
        return jobs.checked(cluster), None if isinstance(instance, AmlDaskError) else instance

    @property
    def cluster(self) -> Cluster:
        return self.compute[0]

    @property
    def gpu(self) -> bool:
        if self.local or self.settings.gpu is not None:
            return describe.guess_gpu(self.settings)
        return (
            bool(self.cluster.gpus)
            if self.cluster.cores
            else self.cluster.size.upper().startswith("STANDARD_N")
        )

    @property
    def most(self) -> int:
        return self.settings.max_nodes or self.settings.nodes

    def _change(self, **values: Any) -> None:
        self.settings = self.settings.model_copy(update=values)

    def _place(self) -> None:
        session, link = self.session, self.session.link
        assert link and session.record and session.record.scheduler
        import_module("distributed")  # Threads that import a package at once may deadlock.
        asks: list[Callable[[], Any]] = [lambda: self.compute, session.survey, link.versions]
        _, survey, (python, versions) = map(jobs.checked, jobs.side_by_side(lambda ask: ask(), asks))
        if survey.error or survey.scheduler != "up":
            raise AmlDaskError(f"Nothing was submitted. {survey.error or survey.scheduler_error}")
        self._change(pool=self.cluster.name)
        serving = [job for job in survey.live if session.serves(job) and job.active]
        serving = [
            job for job in serving if not (told := survey.report.job(job.name)).reason and not told.draining
        ]
        present = [job for job in serving if job.pool.lower() == self.settings.pool.lower()]
        before = self._live_plan(survey, present)
        if not self.add:
            self._keep_settings(before)
        self._resolve_size(before)
        adaptive = self.settings.max_nodes is not None
        if before and before.adaptive and not adaptive:  # Stop it buying, then see what it has bought.
            self._open(before.model_copy(update={"minimum": None, "maximum": None}), {})
            return self._place()

        have = 0 if self.add else sum(job.nodes for job in present)
        elsewhere = self._elsewhere(survey, serving) + (sum(job.nodes for job in present) if self.add else 0)
        preflight.check_ceiling(self.settings, elsewhere)
        preflight.check_budget(survey.report.limits.budget, self.cluster)
        layout = self._layout(before)
        self._check(have, layout, tls=link.address.startswith("tls"))
        job = self.job = self._describe(python, versions, layout, before)
        plan = PoolPlan(
            session=session.name,
            name=self.settings.pool,
            settings=_kept(self.settings),
            deadline=job.deadline,
            layout=layout,
            gpu=self.gpu,
            price=self.cluster.price,
        )
        receipt = self.receipt
        receipt.pool, receipt.adaptive, receipt.started_pool = (
            plan.name,
            adaptive,
            before is None and not present,
        )
        receipt.nodes, receipt.at_least = self.settings.nodes, self.settings.at_least
        receipt.jobs = [] if self.add else [each.name for each in present]
        for bundle in self.bundles:
            code.send(link, bundle)
            self.say(f"Sent {count(bundle.files, 'file')} of your code to the scheduler and the workers.")
        if adaptive:
            self._adapt(plan, job, have)
        elif self.settings.nodes > have:
            self._grow(plan, job, have)
        elif self.settings.nodes < have:
            self._shrink(plan, survey, present, have)
        elif have:
            self.say(f"Pool {plan.name} has {count(have, 'node')} already.")
        else:
            self._open(plan.model_copy(update={"deadline": None}), {})
        return None

    def _live_plan(self, survey: Survey, present: Sequence[Job]) -> PoolPlan | None:
        reported = survey.report.pool(self.session.name, self.settings.pool)
        live = reported and not reported.ended and (present or reported.plan.adaptive)
        return reported.plan if reported and live and not self.add else None

    def _keep_settings(self, before: PoolPlan | None) -> None:
        asked = _kept(self.settings)
        for key, value in (before.settings if before else {}).items():
            if (
                key not in asked
                or asked[key] == _plain(value)
                or (key == "tags" and self.settings.given(key))
            ):
                continue
            if self.settings.given(key):
                shown = f" {_plain(value)}" if Settings.model_fields[key].repr and value is not None else ""
                raise AmlDaskError(
                    f"Pool {self.settings.pool} is live with another {flag(key)}{shown and ':'}{shown}, "
                    "and all its nodes "
                    "must be alike. Leave that out, or first end the pool with `amldask down --pool "
                    f"{self.settings.pool}`."
                )
            self._change(**{key: tuple(value) if isinstance(value, list | tuple) else value})

    def _resolve_size(self, before: PoolPlan | None) -> None:
        """Turns a size in workers into one in nodes."""
        if not self.workers:
            return
        if self.local and not before and not self.settings.nworkers and not self.gpu:
            self._change(nworkers=1)  # The machine is shared out, so a node has no natural size.
        layout = self._layout(before)
        if layout is None and not self.settings.nworkers and any(self.workers.values()):
            raise AmlDaskError(
                f"How many workers a node of pool {self.settings.pool} runs is not known until one boots. "
                "Give the size in nodes, or set nworkers."
            )
        each = layout.processes if layout else self.settings.nworkers or 1
        for key, number in self.workers.items():
            self._change(**{key: number // each if key == "max_nodes" else -(-number // each)})
        if self.settings.max_nodes is not None:
            self._change(max_nodes=max(self.settings.max_nodes, self.settings.min_nodes or 0, 1))
        preflight.check_ceiling(self.settings, 0)

    def _layout(self, before: PoolPlan | None) -> Layout | None:
        cluster, settings = self.cluster, self.settings
        if before and before.layout and not self.local:
            return before.layout
        if not cluster.cores or not cluster.memory or (self.local and self.gpu):
            return None
        share = max(self.most, 1) if self.local else 1
        gpus = (cluster.gpus or 0) if self.gpu else 0
        nworkers = before.layout.processes if before and before.layout else settings.nworkers
        cores, memory = max(cluster.cores // share, 1), cluster.memory // share
        return split_node(cores, memory, gpus, nworkers, settings.nthreads, settings.memory_limit)

    def _elsewhere(self, survey: Survey, serving: Sequence[Job]) -> int:
        nodes: dict[str, int] = {}
        for job in serving:
            nodes[job.pool] = nodes.get(job.pool, 0) + job.nodes
        for pool in survey.report.pools:
            if pool.plan.session == self.session.name and not pool.ended:
                nodes[pool.plan.name] = max(nodes.get(pool.plan.name, 0), pool.plan.maximum or 0)
        return sum(number for name, number in nodes.items() if name.lower() != self.settings.pool.lower())

    def _check(self, have: int, layout: Layout | None, tls: bool) -> None:
        settings, (cluster, instance) = self.settings, self.compute
        if settings.max_nodes is not None:
            needed = settings.min_nodes or 0
        else:
            needed = settings.nodes
            if settings.at_least and cluster.quota_nodes is not None:
                cluster = replace(
                    cluster,
                    quota_nodes=None if cluster.quota_nodes >= settings.at_least else cluster.quota_nodes,
                )
        if self.local:
            warnings = list(preflight.check_local(settings, layout or Layout(1, 1, 0), self.most))
        else:
            warnings = list(preflight.check_cluster(settings, cluster, instance, needed, needed - have, tls))
        if layout and cluster.cores and cluster.memory:
            share = max(self.most, 1) if self.local else 1
            warnings += preflight.check_layout(
                settings, layout, max(cluster.cores // share, 1), cluster.memory // share
            )
        warnings += preflight.check_variables(settings)
        for warning in warnings:
            self.say(f"Warning: {warning}")

    def _describe(
        self, python: str, versions: dict[str, str], layout: Layout | None, before: PoolPlan | None
    ) -> JobSpec:
        link, stored, settings = self.session.link, self.session.record, self.settings
        assert link and stored and stored.scheduler
        if self.local:
            settings = settings.model_copy(
                update={"gpu": self.gpu, "nworkers": layout.processes if layout else settings.nworkers}
            )
        versions = describe.installed_versions() | {
            name: versions[name] for name in describe.PINNED if name in versions
        }
        settings = settings.model_copy(update={"owner": self.session.owner})
        job = describe.describe(
            settings, self.session.name, link.address, gpu=self.gpu, python=python, versions=versions
        )
        job = describe.bound(job, link.id, stored.scheduler.key_url, before.deadline if before else None)
        return self.adjust(replace(job, share=max(self.most, 1) if self.local else None))

    def _open(self, plan: PoolPlan, sizes: dict[str, int]) -> None:
        link = self.session.link
        if (
            link
            and link.managed
            and (refusal := link.ask("amldask_open", 30, plan=plan.model_dump(mode="json"), jobs=sizes))
        ):
            raise AmlDaskError(refusal)

    def _adapt(self, plan: PoolPlan, job: JobSpec, have: int) -> None:
        cluster, minimum, maximum = self.cluster, self.settings.min_nodes or 0, self.most
        free = cluster.free_quota_nodes
        caps = {"the cluster's maximum": cluster.max_nodes, "the quota": cluster.quota_nodes}
        caps["the unused quota"] = None if free is None else max(free + have, minimum, 1)
        for what, cap in caps.items():
            if cap is not None and cap < maximum:
                if cap == 0:
                    raise AmlDaskError(f"Pool {plan.name} can have no node within {what}. Have that raised.")
                maximum = cap
                self.say(f"Pool {plan.name} will stay within {what}, {count(cap, 'node')}.")
        text = render_job(replace(job, nodes=1))
        self.say(f"Pool {plan.name} scales with the work, from {minimum} up to {self._offer(maximum, plan)}")
        self.receipt.nodes = minimum
        self._open(plan.model_copy(update={"minimum": minimum, "maximum": maximum, "job_yaml": text}), {})

    def _offer(self, nodes: int, plan: PoolPlan) -> str:
        text = shape(nodes, plan.layout) + ("" if self.local else f", on {self.cluster.size}")
        if plan.price:
            text += f", about {nodes * plan.price.hourly:.2f} {plan.price.currency} an hour"
        return text + (f", for {duration(plan.deadline - time.time())}." if plan.deadline else ".")

    def _grow(self, plan: PoolPlan, job: JobSpec, have: int) -> None:
        more, session = self.settings.nodes - have, self.session
        each = more if self.settings.at_least is None else 1
        text = render_job(replace(job, nodes=each))
        names = [new_job_name() for _ in range(more // each)]
        lead = f" has {count(have, 'node')}; adding" if have else ":"
        self.say(f"Pool {plan.name}{lead} {self._offer(more, plan)}")

        def note(stored: Record) -> None:
            stored.jobs |= {
                name: JobRecord(pool=plan.name, nodes=each, deadline=plan.deadline) for name in names
            }

        record.edit(session.name, note, session.record)
        unsure: list[str] = []
        try:
            self._open(plan, dict.fromkeys(names, each))
            unsure = self.receipt.submitted = names
            jobs.submit(session.backend, names[0], text)  # Alone, as a mistake would be in all.
            for result in jobs.side_by_side(
                lambda name: jobs.submit(session.backend, name, text), names[1:], cost=2
            ):
                jobs.checked(result)
        except AmlDaskError as error:
            self._withdraw(
                names,
                error,
                made_none=not unsure
                or (len(names) == 1 and isinstance(error, BackendError) and error.absent),
            )
            raise
        self.receipt.jobs += names

    def _withdraw(self, names: list[str], error: AmlDaskError, made_none: bool) -> None:
        if made_none:
            down.forget(self.session, names, str(error))
            self.receipt.submitted = []
            return
        self.session.reload()
        with suppress(AmlDaskError):
            outcome = down.end_jobs(self.session, names, "failure", str(error), timeout=10)
            if outcome.remaining:
                self.say(
                    f"These jobs may exist all the same: {', '.join(outcome.remaining)}. `amldask down` "
                    "ends them."
                )

    def _shrink(self, plan: PoolPlan, survey: Survey, present: Sequence[Job], have: int) -> None:
        wanted = self.settings.nodes
        cheapest_first = sorted(
            present, key=lambda job: (survey.report.job(job.name).workers > 0, -(job.created or 0))
        )
        names = jobs_to_drop({job.name: job.nodes for job in cheapest_first}, have - wanted)
        if names is None:
            sizes = " and ".join(str(job.nodes) for job in present)
            raise AmlDaskError(
                f"Pool {plan.name} cannot go from {have} to {count(wanted, 'node')}: Azure ML ends only "
                "whole jobs, and its "
                f"jobs have {sizes} nodes. Nothing was changed. To shrink it without losing data, first "
                "grow it by "
                f"{wanted} to {have + wanted}, then ask for {wanted}; or let it scale with --min-nodes "
                "and --max-nodes."
            )
        down.move_data(self.session, survey, names, count(have - wanted, "node"), self.say, down.TIMEOUT)
        outcome = down.end_jobs(
            self.session, names, "user", f"The pool was shrunk to {wanted}.", down.TIMEOUT, survey
        )
        self.receipt.jobs = [name for name in self.receipt.jobs if name not in names]
        if complaint := outcome.complaint():
            raise AmlDaskError(complaint)


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _kept(settings: Settings) -> dict[str, Any]:
    """What a live pool remembers."""
    return {key: _plain(getattr(settings, key)) for key in (*NodeSettings.model_fields, "tags")}
