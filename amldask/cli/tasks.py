"""The Invoke namespace."""

from __future__ import annotations

from invoke import Collection

from amldask.cli import accounts, deploy, down, download, examine, init, run, status, submit, sync, up

namespace = Collection(
    *deploy.TASKS,
    init.init,
    up.scheduler_up,
    up.pool_up,
    up.render,
    run.run,
    submit.submit,
    download.download,
    sync.sync,
    status.status,
    status.logs,
    down.down,
    examine.errors,
    examine.replay,
    examine.report,
    accounts.usage,
    accounts.reap,
)
