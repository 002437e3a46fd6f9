"""Brings the files of a standalone job to this machine."""

from __future__ import annotations

import gc
import json
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from amldask.backends.azure.backend import AzureBackend
from amldask.backends.azure.results import Blob, Results
from amldask.concurrency import in_parallel
from amldask.errors import AmlDaskError, BackendError
from amldask.model.job import FINAL_STATUSES, Job
from amldask.model.words import Say, count, size
from amldask.node.messages import ERRORS, KEPT_FOLDER, KEPT_LIST, OUTPUTS
from amldask.session.lookup import Lookup
from amldask.settings import values
from amldask.standalone import target
from amldask.store import failures, files, record

FOLDER = "amldask-results"
#: Bytes that `submit` brings unasked.
UNASKED = 2**30
#: No list of failed tasks is longer.
ERRORS_BYTES = 2**27
#: How many files an error names, and the seconds between lines of progress.
NAMED = 10
PROGRESS_INTERVAL = 2.0


def find_job(lookup: Lookup, say: Say) -> tuple[AzureBackend | None, Job]:
    """The latest standalone job of the session or of the caller, or the job that `session` names.

    The backend is None for the local one.
    """
    name = lookup.settings.session
    records = [stored for stored in lookup.records() if name in (None, stored.session)]
    records = [stored for stored in records if lookup.configured_for(stored)]
    recorded = [(job, stored) for stored in records for job in record.all_jobs(stored).values() if job.script]
    backend = lookup.backend
    if recorded:
        backend = lookup.of_record(recorded[-1][1]).backend
    labels = {"dask_owner": lookup.settings.owner} | ({"dask_session": name} if name else {})
    jobs = {job.name: job for job, _ in recorded}  # A listing may lack the newest.
    results = Results(backend.access) if isinstance(backend, AzureBackend) else None
    listed = results.standalone_jobs(labels) if results else backend.find(**labels)
    jobs |= {job.name: job for job in listed if job.script}
    latest_first = sorted(jobs.values(), key=lambda job: job.submitted, reverse=True)
    names = [job.name for job in latest_first] or [name or ""]
    job = next(filter(None, map(results.job if results else backend.get, filter(None, names))), None)
    if job is None:
        raise AmlDaskError(
            f"You are {lookup.settings.owner}, and have no standalone job"
            + (f" in a session {name}" if name else "")
            + ". Give --owner if it was submitted under another name, or the job's own name as --session."
        )
    if earlier := [
        other for other in latest_first if other.session == job.session and other.name != job.name
    ]:
        say(
            f"Session {job.session} has had several jobs, and this is the latest, {job.name}. "
            f"For the one before, use --session {earlier[0].name}."
        )
    return backend if isinstance(backend, AzureBackend) else None, job


@dataclass
class DownloadResult:
    folder: Path
    #: The job's files that the folder now holds.
    files: list[str] = field(default_factory=list)
    #: For each that it does not hold, why.
    problems: dict[str, str] = field(default_factory=dict)
    #: Bytes that were left in storage for their size.
    left: int = 0
    #: Whether the job's first node had listed what it kept.
    is_listed: bool = False

    @property
    def summary(self) -> str:
        return f"{self.folder} has {count(len(self.files), 'file')} of the job."

    @property
    def complaint(self) -> str:
        """Empty if all is well."""
        if not self.problems:
            return ""
        lines = [f"  {name!r}: {problem}" for name, problem in sorted(self.problems.items())[:NAMED]]
        return "\n".join([f"{count(len(self.problems), 'file')} did not come to {self.folder}:", *lines])


class Download:
    def __init__(self, backend: AzureBackend, job: Job, say: Say) -> None:
        self.job = job
        self.say = say
        self.results = Results(backend.access)
        self._lock = threading.Lock()
        self._done = 0
        self._total = 0
        self._told = time.monotonic()
        #: Once Azure has failed so, asking for each further file would only take as long again.
        self._fatal: BackendError | None = None

    def run(self, output: str | None, limit: int | None = None) -> DownloadResult:
        """Brings up to `limit` bytes. A file that cannot come stops no other."""
        job = self.job
        if job.status not in FINAL_STATUSES:
            raise AmlDaskError(
                f"Job {job.name} has not ended (it is {job.status}), so its files are not complete. "
                f"Wait for it with `amldask logs --session {job.session} --follow`."
            )
        outcome = DownloadResult(Path(output).expanduser().absolute() if output else self._usual_folder())
        _collect_promptly()
        blobs = self._blobs(outcome)
        names = _within(blobs, limit)
        self._total = sum(blobs[name].size for name in names)
        outcome.left = sum(blob.size for blob in blobs.values()) - self._total
        if not names:
            return self._with_errors(outcome, blobs)
        folder = target.Folder(outcome.folder, job.name)
        self.say(f"Bringing {count(len(names), 'file')}, {size(self._total)}, to {outcome.folder}.")
        problems = in_parallel(lambda name: self._bring(folder, name, blobs[name]), names)
        for name, problem in zip(names, problems, strict=True):
            if problem:
                outcome.problems[name] = str(problem)
            else:
                outcome.files.append(name)
        return self._with_errors(outcome, blobs)

    def _with_errors(self, outcome: DownloadResult, blobs: dict[str, Blob]) -> DownloadResult:
        """Stores the job's list of failed tasks where `amldask errors` reads it."""
        blob = blobs.get(f"{OUTPUTS}/{ERRORS}")
        if not blob or blob.size <= ERRORS_BYTES:
            with suppress(OSError, BackendError):
                listed = b"".join(self.results.read(blob)) if blob else b""
                files.write_atomically(failures.list_path(self.job.session), listed)
        return outcome

    def _usual_folder(self) -> Path:
        """A session's name may be used again, and two jobs never share a folder."""
        name = self.job.name
        with suppress(ValueError):  # Anyone may have written the label.
            name = values.name(self.job.session)
        folder = Path(FOLDER, name).absolute()
        is_free = target.job_of(folder) in (None, self.job.name)
        return folder if is_free else folder.with_name(f"{name}.{self.job.name}")

    def _blobs(self, outcome: DownloadResult) -> dict[str, Blob]:
        """By path in the script's folder. Notes the files that the node listed and that storage lacks."""
        uploaded = self.results.uploaded(self.job.name)
        listed = self._listed(uploaded.pop(KEPT_LIST)) if KEPT_LIST in uploaded else None
        outcome.is_listed = listed is not None
        blobs = {}
        gathered = {}
        for name, blob in uploaded.items():
            if name.startswith(f"{KEPT_FOLDER}/"):
                gathered[name.partition("/")[2]] = blob
            else:
                blobs[f"{OUTPUTS}/{name}"] = blob
        blobs |= gathered
        if listed is None or listed.keys() - blobs.keys():
            for name, blob in self.results.mounted(self.job.name).items():
                if listed is None or f"{OUTPUTS}/{name}" in listed:  # The rest is from before a restart.
                    blobs.setdefault(f"{OUTPUTS}/{name}", blob)
        for name, length in (listed or {}).items():
            if name not in blobs or blobs[name].size < length:
                blobs.pop(name, None)
                outcome.problems[name] = (
                    "The script made it, but storage does not have it whole. Unless it was deleted there, "
                    "Azure ML failed to upload it: run the job again, and write it to a shared_path."
                )
        return blobs

    def _listed(self, blob: Blob) -> dict[str, int] | None:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            files = json.loads(b"".join(self.results.read(blob)))["files"]
            return {name: int(length) for name, length in files.items()}
        return None

    def _bring(self, folder: target.Folder, name: str, blob: Blob) -> str:
        """Returns why it cannot, or nothing."""
        try:
            if self._fatal:
                raise self._fatal
            folder.receive(name, blob, self.results.read, self._count)
        except BackendError as error:
            if error.status in (None, 401, 403):
                self._fatal = error
            return f"{error} The same download goes on from where it stopped."
        except target.Refused as error:
            return str(error)
        except OSError as error:
            return f"{error.strerror}. Correct that, or choose another --output."
        return ""

    def _count(self, length: int) -> None:
        with self._lock:
            self._done += length
            if time.monotonic() - self._told > PROGRESS_INTERVAL:
                self._told = time.monotonic()
                self.say(f"{size(self._done)} of {size(self._total)}")


def _collect_promptly() -> None:
    """Commands put off collecting garbage while the SDKs load, but every request leaves some."""
    gc.freeze()
    gc.set_threshold(700)


def _within(blobs: dict[str, Blob], limit: int | None) -> list[str]:
    """The smallest of the top files and folders, each whole: part of a dataset would pass for all of it."""
    sizes = Counter[str]()
    for name, blob in blobs.items():
        sizes[name.partition("/")[0]] += blob.size
    chosen = set()
    total = 0
    for top, length in reversed(sizes.most_common()):
        total += length
        if limit is None or total <= limit:
            chosen.add(top)
    return sorted(name for name in blobs if name.partition("/")[0] in chosen)
