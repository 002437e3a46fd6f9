"""Our scheduler in a test's own process, with real Dask workers, on a clock that the test moves."""

import asyncio
import itertools
import time
from dataclasses import dataclass, field

import yaml
from distributed import Client, Worker

from amldask.errors import BackendError
from amldask.jobs import actions
from amldask.model.job import FINAL_STATUSES, Job
from amldask.model.pool import Target, Wanted
from amldask.model.protocol import Change, Snapshot
from amldask.model.session import Limits, SchedulerRecord
from amldask.model.spec import dump_spec
from amldask.model.wishes import EndPool, Room, SetPool, StandIn, TakeBack
from amldask.node import transfer
from amldask.node.layout import Layout
from amldask.scheduler.api import Api
from amldask.scheduler.server import SessionScheduler
from amldask.scheduler.state import SessionState
from amldask.session import builder
from amldask.settings import Settings, Workspace
from amldask.settings.tags import NODES_TAG
from amldask.store.record import Record
from tests.support import free_port

SESSION = "s"
OWNER = "ada@login"
SCHEDULER_ID = "Scheduler-1"
STACK = builder.Stack(builder.Software(None, [], [], []), {"image": "any"})
NUMBERS = itertools.count()


@dataclass
class Submitted:
    pool: str
    nodes: int
    status: str = "Queued"
    workers: list = field(default_factory=list)


class Jobs:
    """A backend whose jobs wait until the test boots them."""

    workspace = Workspace(subscription="0" * 8 + "-0000" * 3 + "-" + "0" * 12, resource_group="g", name="w")
    poll_interval = 1.0

    def __init__(self):
        self.jobs = {}
        self.ceiling = None
        self.nodes_elsewhere = 0
        self.is_signed_out = False
        self.on_submit = lambda name, job: None

    def _check_sign_in(self):
        if self.is_signed_out:
            raise BackendError("Not signed in.", 401)

    def tags(self):
        self._check_sign_in()
        return {NODES_TAG: str(self.ceiling)} if self.ceiling else {}

    def submit(self, name, job_yaml):
        self._check_sign_in()
        definition = yaml.load(job_yaml, yaml.CSafeLoader)
        if name not in self.jobs:
            self.jobs[name] = Submitted(
                definition["tags"]["dask_pool"], definition["resources"]["instance_count"]
            )
            self.on_submit(name, self.jobs[name])
        return self.get(name)

    def get(self, name):
        self._check_sign_in()
        job = self.jobs.get(name)
        return job and Job(
            name=name, session=SESSION, owner=OWNER, pool=job.pool, nodes=job.nodes, status=job.status
        )

    def find(self, **properties):
        own = [self.get(name) for name in list(self.jobs)]
        other = Job(session="other", owner=OWNER, nodes=self.nodes_elsewhere, status="Running")
        return own if "dask_session" in properties else [*own, other]

    def cancel(self, name):
        self._check_sign_in()
        if name in self.jobs and self.jobs[name].status not in FINAL_STATUSES:
            self.jobs[name].status = "Canceled"

    def failure(self, name):
        return "The node was pre-empted."

    def log_files(self, name):
        return {}

    def compute_errors(self, pool):
        return []


class InProcess:
    """Each method returns once the scheduler has nothing more to do at this time on the clock."""

    def __init__(self, **limits):
        self.time = time.time()
        self.backend = Jobs()
        self.loop = asyncio.new_event_loop()
        self.boots = True
        self.own = SchedulerRecord(address=f"tcp://127.0.0.1:{free_port()}", id=SCHEDULER_ID)
        record = Record(session=SESSION, owner=OWNER, workspace=Jobs.workspace, scheduler=self.own)
        self.state = SessionState(record, lambda: self.time)
        self.state.backend = self.backend
        self.state.limits = Limits(**limits)
        self.run(self._start())

    def run(self, awaitable):
        return self.loop.run_until_complete(asyncio.wait_for(awaitable, 60))

    async def _start(self):
        port = int(self.own.address.rpartition(":")[2])
        place = {"host": "127.0.0.1", "port": port, "dashboard_address": "127.0.0.1:0"}
        self.scheduler = SessionScheduler(self.state, SCHEDULER_ID, **place)
        self.api = Api(self.scheduler)
        await self.scheduler
        self.client = await Client(self.own.address, asynchronous=True, set_as_default=False)

    def close(self):
        async def close():
            await self.client.close()
            await asyncio.gather(*(self._close(job) for job in self.backend.jobs.values()))
            await self.state.save()
            await self.scheduler.close()
            await self.scheduler.keeper.disk.after_deletions()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        self.loop.run_until_complete(close())
        self.loop.close()

    # What commands do

    def set_pool(self, name, nodes, most=None, lifetime=None, project=None):
        """Returns the reply and the wish. With `most` the pool is adaptive."""
        settings = Settings(pool=name, owner=OWNER, tls="off")
        spec = builder.build(settings, SESSION, self.own, builder.Machines(gpu=False), STACK)
        wanted = Wanted(
            version=str(next(NUMBERS)),
            spec=dump_spec(spec),
            target=Target(nodes, nodes if most is None else most),
            adaptive=most is not None,
            one_node_jobs=most is not None,
            deadline=lifetime and self.time + lifetime,
            layout=Layout(1, 1, 0),
            offers={f"pool-{name}": 1},
            config_file=project and f"{project}/amldask.yaml",
        )
        wish = SetPool(pool=name, wanted=wanted, room=Room(team=self._team_room()), timeout=20)
        return self.wish(wish), wish

    def end_pool(self, name):
        return self.wish(EndPool(pool=name, detail="It was ended.", timeout=20))

    def take_back(self, wish):
        undo = {"pool": wish.pool, "version": wish.wanted.version, "settings": None}
        return self.wish(TakeBack(**undo, reason="user", detail="It was taken back.", timeout=20))

    def stand_in(self):
        return self.wish(StandIn(team_room=self._team_room()))

    def _team_room(self):
        return self.backend.ceiling and self.backend.ceiling - self.backend.nodes_elsewhere

    def wish(self, wish):
        """The command submits what the reply names, with a sign-in of its own."""
        reply = self.run(self.api.wishes.grant(wish))
        was_signed_out, self.backend.is_signed_out = self.backend.is_signed_out, False
        for job in reply.submit:
            assert not actions.submit(self.backend, self.pool(job.pool).job_spec, [job], None)
        self.backend.is_signed_out = was_signed_out
        self.run(self.api.change(Change(session=SESSION, owner=OWNER, jobs=reply.submit).model_dump_json()))
        self.wait(0)
        return reply

    # What clients do

    def scatter(self, value):
        return self.run(self.client.scatter([value], hash=False))[0]

    def submit(self, function, *arguments, **options):
        async def submit():
            future = self.client.submit(function, *arguments, pure=False, **options)
            while future.key not in self.scheduler.tasks:
                await asyncio.sleep(0.002)
            return future

        return self.run(submit())

    def compute(self, collection):
        future = self.client.compute(collection)
        self.until(lambda: future.key in self.scheduler.tasks)
        return future

    def until(self, condition):
        """Lets the workers and the client go on, while the clock stands still."""

        async def wait():
            while not condition():
                await asyncio.sleep(0.002)

        self.run(wait())

    def gather(self, futures):
        return self.run(self.client.gather(futures))

    # What Azure and the nodes do

    def evict(self, name):
        async def evict():
            job = self.backend.jobs[name]
            job.status = "Failed"
            await self._close(job)
            for node in self.state.nodes.get(name, {}).values():
                node.heard = 0

        self.run(evict())
        self.wait(0)

    def wait(self, seconds, steps=1):
        for _ in range(steps):
            self.time += seconds / steps
            for _ in range(3):  # One check leads to another.
                self.run(self._round())

    async def _round(self):
        await self._nodes()
        self.api.check()
        self.api.step()
        if asking := self.scheduler.pools.gate._asking:
            await asyncio.wrap_future(asking)
        while self.scheduler._spawned:
            await asyncio.wait(self.scheduler._spawned)
        await self.api.reconciler.follow()
        await self._nodes()

    async def _nodes(self):
        for name, job in list(self.backend.jobs.items()):
            if job.status == "Queued" and self.boots:
                job.status = "Running"
                for rank in range(job.nodes):
                    await self._boot(name, job, rank)
            for rank in range(job.nodes) if job.status == "Running" else ():
                reply = await self.api.nodes.watch(None, name, rank, SCHEDULER_ID, True, False, None, 0)
                job.status = "Completed" if "stop" in reply else job.status
            if job.status in FINAL_STATUSES:
                await self._close(job)

    async def _boot(self, name, job, rank):
        resources = {f"pool-{job.pool}": 1}
        about = {"session": SESSION, "pool": job.pool, "nodes": job.nodes, "scheduler_id": SCHEDULER_ID}
        about |= {"layout": (1, 1, 0), "death_timeout": 60, "resources": resources}
        about |= {"warning": "", "uptime": 0, "deadline": None}
        if "stop" in await self.api.nodes.join(name, rank, about):
            return
        origin = {"scheduler": SCHEDULER_ID, "job": name, "rank": rank}
        worker = Worker(
            self.own.address,
            nthreads=1,
            memory_limit=0,
            resources=resources,
            startup_information={"amldask": lambda _: origin},
            dashboard=False,
            dashboard_address="127.0.0.1:0",
        )
        transfer.install(worker)
        job.workers.append(await worker)
        while self.scheduler.workers[worker.address] not in self.scheduler.joined():
            await asyncio.sleep(0.002)

    async def _close(self, job):
        while job.workers:
            worker = job.workers.pop()
            await worker.close(executor_wait=False)
            while worker.address in self.scheduler.workers:
                await asyncio.sleep(0.002)

    # What there is

    def pool(self, name):
        return self.scheduler.pools.current(name)

    def snapshot(self):
        return Snapshot.model_validate_json(self.api.snapshot())

    def live(self, pool=None):
        """The jobs that Azure would bill, by name."""
        jobs = self.backend.jobs.items()
        return {
            name: job for name, job in jobs if job.status not in FINAL_STATUSES and pool in (None, job.pool)
        }

    def workers(self, pool):
        return [worker for job in self.live(pool).values() for worker in job.workers]

    def warnings(self):
        return "\n".join(str(message) for _, message in self.scheduler.get_events("warn"))
