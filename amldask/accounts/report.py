"""One session as a page that needs no network: its figures, plots, events and advice."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from datetime import datetime, timezone
from itertools import accumulate, cycle
from typing import Any, NamedTuple

from bokeh import models
from bokeh.embed import components
from bokeh.layouts import column
from bokeh.models.annotations import Label, Span  # type: ignore[attr-defined]
from bokeh.palettes import Category10_10
from bokeh.plotting import figure
from bokeh.resources import Resources
from jinja2 import Environment

from amldask.accounts import causes
from amldask.accounts.advice import advise
from amldask.accounts.forecast import PAUSE
from amldask.accounts.measured import Measured
from amldask.assets import asset_folder
from amldask.errors import printable
from amldask.model.account import Account
from amldask.model.cost import weight
from amldask.model.job import Job
from amldask.model.words import amount, count, duration, size
from amldask.settings.values import NODE_HOURS
from amldask.store.task_times import Times
from amldask.store.timeline import Load, Stretch

#: Events that are marked in the plots. The table has them all.
MARKED = 40
#: Kinds of task that are listed.
LISTED = 20
KINDS = {
    "eviction": "Eviction",
    "failure": "Failure",
    "idle": "Idle",
    "lifetime": "Lifetime",
    "budget": "Budget",
    "user": "Ended",
}


class Event(NamedTuple):
    time: float
    kind: str
    pool: str
    nodes: int
    detail: str


def events(jobs: Collection[Job]) -> list[Event]:
    """Why nodes went. A pool's jobs that end together, for one reason, are one event."""
    found: list[Event] = []
    for job in sorted((job for job in jobs if job.reason), key=lambda job: job.ended or 0):
        detail = printable(job.detail).partition("\n")[0]
        kind = "Sleep" if job.slept else KINDS[job.reason or "user"]
        event = Event(job.ended or job.submitted, kind, job.pool, job.nodes, detail)
        for index, other in enumerate(found[-10:], max(len(found) - 10, 0)):
            if (other.pool, other.detail) == (event.pool, detail) and event.time - other.time < 5:
                found[index] = other._replace(nodes=other.nodes + job.nodes)
                break
        else:
            found.append(event)
    return found


def spend(jobs: Collection[Job], unit: str, now: float) -> tuple[list[float], list[float]]:
    """Times, and what had been spent by each. A job's hours are laid back from its end."""
    changes, earlier = [], 0.0
    for job in [job for job in jobs if job.hours(now)]:
        rate, end = job.nodes * weight(job.price, unit) / 3600, job.ended or now
        if job.session:
            changes += [(end - job.hours(now) * 3600 / job.nodes, rate), (end, -rate)]
        else:  # A sum of jobs whose times are not kept.
            earlier += job.hours(now) * weight(job.price, unit)
    times, steps = zip(*sorted(changes), strict=True) if changes else ((), ())
    spans = zip(times, times[1:], accumulate(steps), strict=False)
    spent = accumulate(((end - start) * rate for start, end, rate in spans), initial=earlier)
    return list(times), list(spent) if times else []


class Plots:
    """They share one axis, of the time since the first submit. No user's text goes into them."""

    def __init__(
        self, start: float, end: float, stretches: Sequence[Stretch], marks: Sequence[Event]
    ) -> None:
        self.start, self.end, self.stretches, self.marks = start, end, stretches, marks
        self.unit, self.scale = next(
            (unit, scale)
            for unit, scale in (("hours", 3600), ("minutes", 60), ("seconds", 1))
            if end - start > 4 * scale or scale == 1
        )
        names = dict.fromkeys(name for stretch in stretches for name in stretch.pools)
        self.colours = dict(zip(names, cycle(Category10_10)))
        self.range, self.figures = models.DataRange1d(range_padding=0.04), list[Any]()

    def x(self, moment: float) -> float:
        return (moment - self.start) / self.scale

    def new(self, title: str, counts: bool = False) -> Any:
        tools = "xpan,xwheel_zoom,reset,save"
        plot: Any = figure(title=title, height=170, sizing_mode="stretch_width", tools=tools)
        plot.x_range, plot.y_range.start, plot.y_range.range_padding = self.range, 0, 0.3
        plot.toolbar.logo, plot.toolbar.autohide, plot.min_border_left = None, True, 60
        plot.xgrid.visible, plot.yaxis.minor_tick_line_color = False, None
        if counts:
            plot.yaxis.ticker.min_interval = 1
        plot.line([0, self.x(self.end)], [0, 0], color="silver")
        for number, event in enumerate(self.marks[:MARKED], 1):
            x = self.x(event.time)
            plot.add_layout(Span(location=x, dimension="height", line_color="gray", line_dash="dotted"))
            if not self.figures:
                place: dict[str, Any] = {"x_offset": 3, "y": 4, "y_units": "screen"}
                plot.add_layout(Label(x=x, text=str(number), text_font_size="11px", **place))
        self.figures.append(plot)
        return plot

    def draw(self, plot: Any, value: Callable[[Load], float], filled: bool) -> None:
        for pool, colour in self.colours.items():
            points, last = [(0.0, 0.0)], self.start
            for each in [each for each in self.stretches if pool in each.pools]:
                if each.start > last:  # The pool had no node in between.
                    points += [(self.x(last), 0), (self.x(each.start), 0)]
                points += [(self.x(moment), value(each.pools[pool])) for moment in (each.start, each.end)]
                last = each.end
            x, y = map(list, zip(*points, strict=True))
            if filled:
                plot.varea(x=x, y1=0, y2=y, color=colour, alpha=0.4)
            else:
                plot.line(x, y, color=colour, line_width=2)

    def limit(self, plot: Any, level: float) -> None:
        plot.line([0, self.x(self.end)], [level, level], color="crimson", line_dash="dashed")


def _kinds(times: Times) -> list[tuple[str, ...]]:
    """Where the threads' time went, most first."""
    total = sum(kind.computing for kind in times.kinds.values()) or 1
    ranked = sorted(times.kinds.items(), key=lambda pair: -pair[1].computing)
    return [
        (
            f"{kind.computing / total:.0%}",
            _seconds(kind.computing),
            f"{kind.tasks:,}",
            _seconds(kind.computing / kind.tasks),
            _seconds(kind.moving),
            printable(name),
        )
        for name, kind in ranked[:LISTED]
    ]


def _seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f}s" if seconds < 60 else duration(seconds)


def page(measured: Measured, now: float) -> str:
    jobs = measured.jobs
    stretches = measured.stretches
    budget = measured.budget
    workspace = measured.workspace
    account, happened = Account.of(jobs, now), events(jobs)
    unit = (
        budget.unit if budget else NODE_HOURS if account.unpriced else next(iter(account.costs), NODE_HOURS)
    )
    times, spent = spend(jobs, unit, now)
    start = min([now, *times, *(job.submitted for job in jobs), *(each.start for each in stretches[:1])])
    plots = Plots(start, max([start + account.seconds, *times]), stretches, happened)
    plots.draw(plots.new("Nodes", counts=True), lambda load: load.nodes, filled=False)
    threads = plots.new("Threads, and those that were busy", counts=True)
    plots.draw(threads, lambda load: load.threads, filled=False)
    plots.draw(threads, lambda load: load.busy_threads, filled=True)
    money = plots.new(f"Spend in {unit}" + ", against the budget" * bool(budget))
    money.line(list(map(plots.x, times)), spent, color="black", line_width=2)
    money.yaxis.formatter.use_scientific = False
    if budget:
        plots.limit(money, budget.amount)
    memory = plots.new("Memory of the fullest worker, against the level at which Dask pauses it")
    plots.draw(memory, lambda load: load.memory_share, filled=False)
    plots.limit(memory, PAUSE)
    memory.yaxis.formatter = models.NumeralTickFormatter(format="0%")
    memory.xaxis.axis_label, memory.height = f"{plots.unit} since the first submit", 200

    script, plot = components(column(plots.figures, sizing_mode="stretch_width"))
    peak = max((load.memory for each in stretches for load in each.pools.values()), default=0)
    figures = {
        "Time": duration(account.seconds),
        "Node-hours": amount(account.node_hours),
        "Cost": account.cost(local=workspace is None),
        "Workers busy": "unknown" if account.busy is None else f"{account.busy:.0%}",
        "Peak memory of a worker": size(peak) if peak else "unknown",
    }
    template = (asset_folder("templates") / "report.html.j2").read_text("utf-8")
    return (
        Environment(autoescape=True, trim_blocks=True)
        .from_string(template)
        .render(
            session=measured.session,
            workspace=workspace,
            began=f"{datetime.fromtimestamp(start, timezone.utc):%Y-%m-%d %H:%M} UTC",
            live=any(job.active for job in jobs),
            figures=figures,
            pools=plots.colours,
            events=[
                (duration(e.time - start), e.kind, e.pool, count(e.nodes, "node"), e.detail) for e in happened
            ],
            advice=advise(measured, now),
            kinds=_kinds(measured.times),
            slowest=[
                (_seconds(task.seconds), printable(task.key), printable(task.worker))
                for task in sorted(measured.times.slowest, reverse=True)
            ],
            errors=[
                (
                    causes.how_many(group),
                    *(printable(group[0][name]) for name in ("error", "key", "traceback")),
                )  # type: ignore[literal-required]
                for group in causes.by_cause(measured.errors)
            ],
            bokeh=Resources(mode="inline", components=["bokeh"], log_level="warn").render_js(),
            script=script,
            plot=plot,
        )
    )
