"""Progress, datasets and resumed runs, in this process and on a given clock."""

import os
import random
import threading
from collections import Counter

import dask.array as da
import dask.dataframe as dd
import pandas as pd
import pytest
from dask import delayed
from distributed import futures_of

from amldask import AmlDaskError
from amldask.store import datasets, kept, runs
from amldask.store.files import session_folder
from tests.in_process import SESSION, InProcess

pytestmark = pytest.mark.filterwarnings("ignore:amldask, session")
PERIOD = 600
#: How often each step has run, and what a step waits for.
RAN = Counter()
GATES = {}


@pytest.fixture
def start():
    started = []
    RAN.clear()
    GATES.clear()

    def start(**limits):
        """A second call stands for a crash, and the session's next scheduler."""
        while started:
            started.pop().close()
        started.append(InProcess(**{"keep_every": PERIOD} | limits))
        return started[-1]

    yield start
    for gate in GATES.values():
        gate.set()
    started.pop().close()


def step(before, number):
    RAN[number] += 1
    threading.Event().wait(0.005)
    if number in GATES:
        GATES[number].wait(30)
    return before + [number]


def chain(length):
    result = []
    for number in range(length):
        result = delayed(step, pure=True)(result, number)
    return result


def slow_bytes(size, seconds):
    threading.Event().wait(seconds)
    return os.urandom(size)


def kept_keys(session):
    return set(session.scheduler.keeper.files)


def on_disk():
    return sum(path.stat().st_size for path in session_folder(SESSION).glob("amldask-kept-*/*"))


def evict_all(session):
    for name in session.live():
        session.evict(name)


def test_an_eviction_costs_only_what_was_computed_since_the_last_copy(start):
    session = start()
    session.set_pool("cpu", 1)
    GATES.update({4: threading.Event(), 7: threading.Event()})
    result = session.compute(chain(10))
    session.until(lambda: RAN[4])
    session.wait(PERIOD)
    GATES[4].set()
    session.until(lambda: RAN[7])  # Dask has long released the result that was copied.

    evict_all(session)
    GATES[7].set()
    session.wait(120, steps=4)

    assert session.gather(result) == list(range(10))
    assert [number for number, times in RAN.items() if times > 1] == [4, 5, 6, 7]


def test_a_copy_goes_once_a_later_one_covers_it_or_nothing_needs_it(start):
    session = start()
    session.set_pool("cpu", 1)
    GATES.update({2: threading.Event(), 5: threading.Event()})
    result = session.compute(chain(6))
    session.until(lambda: RAN[2])
    session.wait(PERIOD)
    (first,) = kept_keys(session)
    GATES[2].set()
    session.until(lambda: RAN[5])
    session.wait(PERIOD)
    (second,) = kept_keys(session)
    assert second != first

    GATES[5].set()
    session.gather(result)
    result.release()
    session.until(lambda: not on_disk())


def test_work_that_is_asked_for_again_is_not_answered_by_a_copy(start, tmp_path):
    session = start()
    session.set_pool("cpu", 1)
    (file := tmp_path / "input").write_text("old")
    source = delayed(file.read_text, pure=True)()
    held = session.compute(source)
    length = session.compute(delayed(len, pure=True)(source))
    session.gather([held, length])
    session.wait(PERIOD)
    held.release()
    session.until(lambda: session.scheduler.tasks[held.key].state == "released")
    assert held.key in kept_keys(session)

    file.write_text("new")
    assert session.gather(session.compute(source)) == "new"


def test_what_saves_the_most_for_each_byte_is_kept_and_makes_way_for_a_sleep(start):
    session = start(keep_limit=25_000)
    session.set_pool("cpu", 1)
    quick = session.submit(slow_bytes, 10_000, 0)
    session.gather(quick)
    session.wait(PERIOD)
    slow = [session.submit(slow_bytes, 10_000, 0.05) for _ in range(2)]
    session.gather(slow)
    session.wait(PERIOD)
    assert kept_keys(session) == {future.key for future in slow} and on_disk() <= 25_000

    scattered = session.scatter(bytes(10_000))
    session.state.limits.sleep_after = 60
    quick.release()
    slow.pop().release()
    session.wait(120, steps=2)
    assert not session.live() and session.gather(scattered) == bytes(10_000)


def test_one_limit_holds_for_all_sessions_and_progress_makes_way_for_a_dataset(start):
    session = start(keep_limit=35_000)
    session.set_pool("cpu", 1)
    kept.write_totals("other", kept.Totals(12_000, 0))
    held = [session.submit(slow_bytes, 10_000, 0.01) for _ in range(3)]
    session.gather(held)
    session.wait(PERIOD)
    assert len(kept_keys(session)) == 2

    published = session.scatter(bytes(20_000))
    session.run(session.client.publish_dataset(large=published))
    assert kept_keys(session) == {published.key} and on_disk() + 12_000 <= 35_000

    kept.write_totals("other", kept.Totals())
    session.wait(PERIOD)
    assert len(kept_keys(session)) == 2
    kept.write_totals("other", kept.Totals(12_000, 0))
    session.wait(1)
    assert kept_keys(session) == {published.key}


def test_a_disk_that_takes_nothing_only_stops_the_copying(start, tmp_path):
    (tmp_path / "file").touch()
    session = start(keep_directory=tmp_path / "file" / "folder")
    session.set_pool("cpu", 1)
    result = session.compute(chain(3))
    session.gather(result)
    session.wait(PERIOD)
    assert not kept_keys(session) and not session.scheduler.failing
    assert session.gather(session.compute(chain(5))) == list(range(5))


def shuffled():
    rows = pd.DataFrame({"key": [n * 7 % 5 for n in range(60)], "v": range(60)})
    return dd.from_pandas(rows, npartitions=4).shuffle("key", shuffle_method="p2p")


def test_a_shuffle_is_right_after_an_eviction_at_any_copy(start):
    session = start(keep_every=0.001)
    session.set_pool("cpu", 2)
    picks = random.Random(0)
    for _ in range(3):
        result = session.compute(shuffled().v.sum())
        for _ in range(picks.randint(1, 6)):
            session.wait(1)
        evict_all(session)
        session.wait(120, steps=4)
        assert session.gather(result) == sum(range(60))
        result.release()


# Datasets


def publish_noise(session):
    async def publish():
        noise = session.client.persist(da.random.default_rng().random(4000, chunks=1000))
        await session.client.publish_dataset(noise=noise, plain={"a": 1})
        return await session.client.gather(futures_of(noise))

    session.set_pool("cpu", 1)
    values = session.run(publish())
    session.wait(0)
    return [value.tobytes() for value in values]


def dataset(session, name):
    async def get():
        return await session.client.get_dataset(name)

    return session.run(get())


def test_the_next_scheduler_has_the_datasets_with_no_node(start):
    values = publish_noise(start(keep_every=None))

    session = start()

    assert sorted(session.run(session.client.list_datasets())) == ["noise", "plain"]
    chunks = session.gather(futures_of(dataset(session, "noise")))
    assert sorted(chunk.tobytes() for chunk in chunks) == sorted(values)
    assert dataset(session, "plain") == {"a": 1} and not session.live()
    session.run(session.client.unpublish_dataset("noise"))
    session = start()
    assert list(session.run(session.client.list_datasets())) == ["plain"] and not on_disk()


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda result, description: result.unlink(),
        lambda result, description: os.truncate(result, 5000),
        lambda result, description: flip(result, -1),
        lambda result, description: flip(result, 40),
        lambda result, description: flip(description, -1),
    ],
)
def test_a_damaged_dataset_is_an_error_that_names_it(start, damage):
    publish_noise(start())
    damage(next(session_folder(SESSION).glob("amldask-kept-*/*")), datasets.path(SESSION, "noise"))

    session = start()

    with pytest.raises(AmlDaskError, match="Dataset 'noise' cannot be used: .* damaged"):
        dataset(session, "noise")
    assert dataset(session, "plain") == {"a": 1}
    session.run(session.client.unpublish_dataset("noise"))
    with pytest.raises(KeyError):
        dataset(session, "noise")


def test_a_dataset_that_was_still_being_computed_is_an_error_and_never_its_predecessor(start):
    session = start()
    session.set_pool("cpu", 1)
    session.run(session.client.publish_dataset(steps=session.scatter("earlier")))
    GATES[1] = threading.Event()
    both = [session.compute(chain(1)), session.compute(chain(2))]
    session.until(lambda: RAN[1])
    session.run(session.client.publish_dataset(steps=both, override=True))

    with pytest.raises(AmlDaskError, match="Dataset 'steps' cannot be used: .* had not been kept"):
        dataset(start(), "steps")


def test_a_dataset_that_cannot_be_kept_says_so(start):
    session = start(keep_limit=100)
    session.set_pool("cpu", 1)
    session.run(session.client.publish_dataset(large=session.scatter(bytes(1000))))
    assert "'large' would not outlast the scheduler" in session.warnings()
    assert "--keep-limit is 100 bytes" in " ".join(session.snapshot().notes)


# Resumed runs


def begin(session, is_resumed):
    """As `run` does, and with a client that belongs to it."""
    blank = {"folder": "", "arguments": [], "words": [], "modules": {}, "env": {}, "packages": {}}
    runs.write(SESSION, runs.Start(id="1", script="job.py", **blank))
    usual = type(session.client)._send_to_scheduler
    session.client._send_to_scheduler = lambda message: usual(
        session.client, message | {"of_run": True} if message["op"] == "update-graph" else message
    )
    session.set_pool("cpu", 1)
    session.run(session.api.begin_run("1", "job.py", is_resumed))
    return session


def fail(session, *futures):
    """A script that fails lets go of its results before it exits."""
    for future in futures:
        future.release()
    session.until(lambda: not session.scheduler.tasks)
    session.wait(2 * PERIOD, steps=2)
    session.run(session.api.end_run(False))


@pytest.mark.parametrize("is_resumed", [True, False])
def test_only_a_resumed_run_takes_what_the_last_one_kept(start, is_resumed):
    session = begin(start(), False)
    result = session.compute(chain(4))
    session.gather(result)
    session.wait(PERIOD)
    fail(session, result)

    session = begin(start(), is_resumed)

    assert session.gather(session.compute(chain(6))) == list(range(6))
    assert RAN[0] == RAN[3] == (1 if is_resumed else 2)
    assert session.run(session.api.end_run(True)) == is_resumed


def test_a_key_that_stands_for_other_work_is_not_reused(start):
    def work(session, number):
        named = delayed(abs)(number, dask_key_name="named")
        after = session.compute(delayed(str, pure=True)(named))
        same = session.compute(delayed(step)([], 0, dask_key_name="same"))
        return [after, same]

    session = begin(start(), False)
    first = session.compute(delayed(abs)(-7, dask_key_name="again"))
    session.gather(first)
    first.release()
    session.until(lambda: not session.scheduler.tasks)
    futures = [session.compute(delayed(abs)(-8, dask_key_name="again")), *work(session, 1)]
    session.gather(futures)
    session.wait(PERIOD)
    fail(session, *futures)

    session = begin(start(), True)

    assert session.gather(session.compute(delayed(abs)(-7, dask_key_name="again"))) == 7
    assert session.gather(work(session, 2)) == ["2", [0]] and RAN[0] == 1


def test_a_failed_runs_results_go_after_seven_days(start):
    session = begin(start(), False)
    result = session.compute(chain(2))
    session.gather(result)
    session.wait(PERIOD)
    fail(session, result)
    kept.tidy(SESSION)
    assert on_disk()

    os.utime(runs.folder(SESSION), (0, session_folder(SESSION).stat().st_mtime - runs.LIFETIME - 60))
    kept.tidy(SESSION)
    assert not on_disk() and not runs.folder(SESSION).exists()


def test_a_projects_second_session_starts_from_the_durations_of_its_first(start):
    def nodes_bought_for_a_burst(session):
        session.set_pool("cpu", 0, most=50, project="/project")
        session.boots = False
        futures = session.client.map(abs, range(300))
        session.until(lambda: len(session.scheduler.tasks) == 300)
        session.wait(1)
        bought = len(session.live())
        session.boots = True
        session.wait(1)
        session.gather(futures)
        session.run(session.scheduler.task_times.save())
        return bought

    assert nodes_bought_for_a_burst(start()) > 1
    assert nodes_bought_for_a_burst(start()) == 1
