"""Reads a recording: one file, gzipped or not, or the controller's folder as one stream in time order."""

import io
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from healthguard.adapters.formats.recording import MAX_LINE, read_entries
from healthguard.cli.inputs import opened, shown_name
from healthguard.model.errors import InputError, Problem
from healthguard.model.recording import Began, Entry, Gap, Header, Listed, Unlisted

SUFFIXES = (".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz")
LATEST = 1e11
MISSING_AFTER = 60.0
"""A running controller writes every few seconds, so a longer time between two files means that one is missing."""
MAX_STEP_BACK = 300.0
"""How far the clock may have been set back between two runs of the controller."""


def warn(problem: Problem) -> None:
    print(f"warning: {problem}", file=sys.stderr)


class _UpToTheCut(io.RawIOBase):
    """Ends where the stream fails, having given all that came before. A buffered read would lose its last part."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self.error: Exception | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            data = b"" if self.error else self._stream.read1(len(buffer))
        except (OSError, EOFError, zlib.error) as error:
            data, self.error = b"", error
        buffer[: len(data)] = data
        return len(data)


def _read_file(name: str) -> Iterator[tuple[int, Entry]]:
    with opened(name) as stream:
        raw, recorded = _UpToTheCut(stream), False
        buffered = io.BufferedReader(raw, 2**16)
        encoding = "utf-16" if buffered.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
        text = io.TextIOWrapper(buffered, encoding, errors="replace")
        try:
            for line, entry in read_entries(iter(lambda: text.readline(MAX_LINE), ""), shown_name(name), warn):
                recorded = recorded or isinstance(entry, Header)
                yield line, entry
        except InputError:
            if not raw.error:
                raise
        if raw.error and not recorded:
            raise raw.error
        if raw.error and not isinstance(raw.error, EOFError):
            warn(Problem(shown_name(name), None, f"it is read only up to its damage: {raw.error}"))


def _files_of(folder: Path, start: float | None) -> list[str]:
    """By the time of their first lines, so that their names do not matter."""
    try:
        paths = [path for path in sorted(folder.iterdir()) if path.name.lower().endswith(SUFFIXES) and path.is_file()]
    except OSError as error:
        raise InputError(Problem(str(folder), None, f"cannot read it: {error.strerror}")) from None
    firsts, clusters = [], set()
    for path in paths:
        if path.name.startswith(".") or (path.suffix != ".gz" and path.with_name(f"{path.name}.gz") in paths):
            continue
        try:
            first = next((entry for _, entry in _read_file(str(path))), None)
        except InputError as error:
            # The controller was killed while it began the file, or has just pruned it.
            if not path.name.startswith("reports-") or "cannot read it" not in str(error) or "denied" in str(error):
                raise
            warn(Problem(str(path), None, "it is left out: not even its first line can be read"))
            continue
        if first is not None:
            firsts.append((first.time or 0, str(path)))
            clusters |= {first.cluster} if isinstance(first, Header) else set()
    if len(clusters) > 1:
        cause = f"it holds recordings of the clusters {' and '.join(sorted(clusters))}; give each a folder of its own"
        raise InputError(Problem(str(folder), None, cause))
    if not paths:
        raise InputError(Problem(str(folder), None, "the folder holds no recording (*.jsonl or *.jsonl.gz)"))
    firsts.sort()
    over = sum(start is not None and time <= start for time, _ in firsts[1:])
    return [name for _, name in firsts[over:]]


def read_recording(name: str, start: float | None = None) -> Iterator[tuple[int, Entry]]:
    """Each entry with its line number, in time order. Files that end before `start` are left out. Raises InputError."""
    in_folder = name != "-" and Path(name).is_dir()
    last: float | None = None
    listed: set[tuple[str, str]] = set()
    unconfirmed: set[tuple[str, str]] = set()
    for file in _files_of(Path(name), start) if in_folder else [name]:
        if in_folder and not Path(file).exists():
            warn(Problem(file, None, "it is left out: it was pruned meanwhile"))
            continue
        recorded = False
        for line, entry in _read_file(file):
            recorded = recorded or isinstance(entry, Header)
            time = _time_of(entry, last, recorded, shown_name(file), line)
            if time != entry.time:
                entry = replace(entry, time=time)
            if isinstance(entry, Header) and last is not None:
                if entry.began is not Began.ROTATION or time - last > MISSING_AFTER:
                    yield line, Gap(last, time, restart=entry.began is Began.START)
                    unconfirmed, confirm_by = set(listed), time + MISSING_AFTER
            elif isinstance(entry, Listed | Unlisted):
                key = entry.scheduler, entry.name
                listed.add(key) if isinstance(entry, Listed) else listed.discard(key)
                unconfirmed.discard(key)
            if unconfirmed and time >= confirm_by:
                # They left in the gap, unless their scheduler has said nothing at all since.
                heard = {scheduler for scheduler, _ in listed - unconfirmed}
                for key in sorted(key for key in unconfirmed if key[0] in heard):
                    listed.discard(key)
                    yield line, Unlisted(time, *key)
                unconfirmed = set()
            last = time
            yield line, entry


def _time_of(entry: Entry, last: float | None, recorded: bool, file: str, line: int) -> float:
    if entry.time is None:
        cause = "a recorded report needs `time`, in seconds since the epoch"
    elif not 0 <= entry.time < LATEST:
        cause = f"`time` is {entry.time:.0f}; give it in seconds since the epoch"
    elif last is None or entry.time >= last:
        return entry.time
    elif not recorded:
        cause = f"`time` goes back from {last} to {entry.time}; sort the recording by time"
    elif last - entry.time > MAX_STEP_BACK:
        cause = f"it overlaps the file before it by {last - entry.time:.0f} s; move one of them out of the folder"
    else:
        return last
    raise InputError(Problem(file, line, cause))
