"""Finds and reads the logs of a job's nodes. The files of all its restarts read as one log."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from amldask.backends.azure.access import Access, explained
from amldask.backends.base import BUILD_LOG
from amldask.errors import BackendError

NODE_LOG = re.compile(r"user_logs/(?:retry_(?P<retry>\d+)/)?std_log(?:_process_(?P<rank>\d+))?\.txt")
#: Between the URLs of one node's files, oldest first.
SEPARATOR = "\n"


def places(files: Mapping[str, str]) -> dict[str, str]:
    """From the URL of each of a job's log files, where each log is, in the order of the ranks."""
    numbered = []
    for path, url in files.items():
        if found := NODE_LOG.fullmatch(path):
            numbered.append((int(found["rank"] or 0), int(found["retry"] or 0), url))
    ranks: dict[str, list[str]] = {}
    for rank, _, url in sorted(numbered):
        ranks.setdefault(str(rank), []).append(url)
    build = next((url for path, url in files.items() if path.endswith("_image_build_log.txt")), None)
    return ({BUILD_LOG: build} if build else {}) | {
        rank: SEPARATOR.join(urls) for rank, urls in ranks.items()
    }


def read(access: Access, place: str, start: int) -> Iterator[bytes]:
    """The log from this byte on. A negative `start` counts from its end."""
    *earlier, latest = place.split(SEPARATOR)
    sizes = [_size(access, url) for url in earlier]
    if start < 0:  # Blob storage has no range that counts from the end.
        start = max(sum(sizes) + _size(access, latest) + start, 0)
    for url, size in zip(earlier, sizes, strict=True):
        if start < size:
            yield from _read_file(access, url, start)
        start = max(start - size, 0)
    yield from _read_file(access, latest, start)


def _size(access: Access, url: str) -> int:
    try:
        with explained("read a job's log"):
            first = access.download(url, {"Range": "bytes=0-0"}, stream=True)
            first.close()
            return int(
                first.headers.get("Content-Range", "").partition("/")[2] or first.headers["Content-Length"]
            )
    except BackendError as error:
        if error.status != 416:  # It is empty.
            raise
        return 0


def _read_file(access: Access, url: str, start: int) -> Iterator[bytes]:
    try:
        with explained("read a job's log"):
            response = access.download(url, {"Range": f"bytes={start}-"}, stream=True)
            skip = 0 if response.status_code == 206 else start  # A server may ignore the range.
            for piece in response.iter_bytes():
                yield piece[skip:]
                skip = max(skip - len(piece), 0)
    except BackendError as error:
        if error.status != 416:  # Nothing is there yet.
            raise
