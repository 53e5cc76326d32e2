"""Reads a recording: one file, gzipped or not, or the controller's folder as one stream in time order.

A file that starts with a header was written by the controller. It may have been cut off anywhere, so a line that cannot
be read is skipped with a warning. Any other file is plain JSON Lines of reports, in which such a line is an error.
"""

import io
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from healthguard.adapters.formats.reports import decode_report, explain_line_error
from healthguard.features.recording.schema import (
    VERSION,
    AnyLine,
    FileReason,
    GapLine,
    HeaderLine,
    ListedLine,
    RecordingEntry,
    UnlistedLine,
)
from healthguard.model.errors import InputError, Problem
from healthguard.terminal.files import opened, shown_name
from healthguard.vendors.readings import is_prompt

SUFFIXES = (".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz")
LATEST = 1e11
MISSING_AFTER = 60.0
"""A running controller writes every few seconds, so a longer time between two files means that one is missing."""
MAX_STEP_BACK = 300.0
"""How far the clock may have been set back between two runs of the controller."""
MAX_LINE = 16 * 2**20
"""The caller must pass in no more than this many characters of a line at once."""
MAX_WARNINGS = 5
_LINE_DECODER = msgspec.json.Decoder(AnyLine)


def warn(problem: Problem) -> None:
    print(f"warning: {problem}", file=sys.stderr)


class _StopsAtError(io.RawIOBase):
    """Turns a read error into the end of the file. A buffered read would lose the data just before the error."""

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


def _read_file(name: str) -> Iterator[tuple[int, RecordingEntry]]:
    with opened(name) as stream:
        raw, has_header = _StopsAtError(stream), False
        buffered = io.BufferedReader(raw, 2**16)
        encoding = "utf-16" if buffered.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
        text = io.TextIOWrapper(buffered, encoding, errors="replace")
        try:
            for line, entry in read_entries(iter(lambda: text.readline(MAX_LINE), ""), shown_name(name), warn):
                has_header = has_header or isinstance(entry, HeaderLine)
                yield line, entry
        except InputError:
            if not raw.error:
                raise
        if raw.error and not has_header:
            raise raw.error
        if raw.error and not isinstance(raw.error, EOFError):
            warn(Problem(shown_name(name), None, f"it is read only up to its damage: {raw.error}"))


def _files_of(folder: Path, start: float | None) -> list[str]:
    """The folder's files, sorted by the time of their first lines, so that their names do not matter."""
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
            clusters |= {first.cluster} if isinstance(first, HeaderLine) else set()
    if len(clusters) > 1:
        message = f"it holds recordings of the clusters {' and '.join(sorted(clusters))}; give each a folder of its own"
        raise InputError(Problem(str(folder), None, message))
    if not paths:
        raise InputError(Problem(str(folder), None, "the folder holds no recording (*.jsonl or *.jsonl.gz)"))
    firsts.sort()
    skipped = sum(start is not None and time <= start for time, _ in firsts[1:])
    return [name for _, name in firsts[skipped:]]


def read_recording(name: str, start: float | None = None) -> Iterator[tuple[int, RecordingEntry]]:
    """Each entry with its line number, in time order. Files that end before `start` are left out. Raises InputError."""
    in_folder = name != "-" and Path(name).is_dir()
    last: float | None = None
    listed: set[tuple[str, str]] = set()
    unconfirmed: set[tuple[str, str]] = set()
    for file in _files_of(Path(name), start) if in_folder else [name]:
        if in_folder and not Path(file).exists():
            warn(Problem(file, None, "it is left out: it was pruned meanwhile"))
            continue
        has_header = False
        for line, entry in _read_file(file):
            has_header = has_header or isinstance(entry, HeaderLine)
            time = _time_of(entry, last, has_header, shown_name(file), line)
            if time != entry.time:
                entry = replace(entry, time=time)
            if isinstance(entry, HeaderLine) and last is not None:
                if entry.began is not FileReason.ROTATION or time - last > MISSING_AFTER:
                    yield line, GapLine(last, time, restart=entry.began is FileReason.START)
                    if entry.began is FileReason.START and entry.version > 1:
                        # The new controller's first complete list says which nodes have left.
                        listed.clear()
                    unconfirmed, confirm_by = set(listed), time + MISSING_AFTER
            elif isinstance(entry, ListedLine | UnlistedLine):
                key = entry.scheduler, entry.name
                listed.add(key) if isinstance(entry, ListedLine) else listed.discard(key)
                unconfirmed.discard(key)
            if unconfirmed and time >= confirm_by:
                # These nodes were not listed again after the gap, so they left in it, unless their scheduler is down.
                heard = {scheduler for scheduler, _ in listed - unconfirmed}
                for key in sorted(key for key in unconfirmed if key[0] in heard):
                    listed.discard(key)
                    yield line, UnlistedLine(time, *key)
                unconfirmed = set()
            last = time
            yield line, entry


def _time_of(entry: RecordingEntry, last: float | None, has_header: bool, file: str, line: int) -> float:
    if entry.time is None:
        message = "a recorded report needs `time`, in seconds since the epoch"
    elif not 0 <= entry.time < LATEST:
        message = f"`time` is {entry.time:.0f}; give it in seconds since the epoch"
    elif last is None or entry.time >= last:
        return entry.time
    elif not has_header:
        message = f"`time` goes back from {last} to {entry.time}; sort the recording by time"
    elif last - entry.time > MAX_STEP_BACK:
        message = f"it overlaps the file before it by {last - entry.time:.0f} s; move one of them out of the folder"
    else:
        return last
    raise InputError(Problem(file, line, message))


class _RecordTag(msgspec.Struct):
    record: str
    version: int = VERSION


def read_entries(
    lines: Iterable[str], file: str, warn: Callable[[Problem], None]
) -> Iterator[tuple[int, RecordingEntry]]:
    """Each entry with its line number. Raises InputError."""
    has_header, skipped = False, 0
    for number, raw in enumerate(lines, 1):
        line = raw.lstrip("\ufeff").strip()
        cut = len(raw) >= MAX_LINE and not raw.endswith("\n")
        if not cut and (not line or is_prompt(line)):
            continue
        try:
            if cut:
                raise ValueError(f"the line is longer than {MAX_LINE // 2**20} MiB")
            entry = _entry(line, file, number)
        except ValueError as error:
            if not has_header:
                raise InputError(Problem(file, number, explain_line_error(line, str(error)))) from None
            # A last line with no line end is only where the file was cut off, and needs no warning.
            if raw.endswith("\n") and (skipped := skipped + 1) <= MAX_WARNINGS:
                warn(Problem(file, number, f"the line is left out: {error}"))
            continue
        has_header = has_header or isinstance(entry, HeaderLine)
        yield number, entry
    if skipped > MAX_WARNINGS:
        warn(Problem(file, None, f"{skipped} lines in all are left out"))


def _entry(line: str, file: str, number: int) -> RecordingEntry:
    """Raises ValueError for a bad line, and InputError for a newer format."""
    if not line.startswith('{"record":'):
        try:
            return decode_report(line)
        except ValueError:
            if _tag_of(line) is None:
                raise
    if '"header"' in line and (tag := _tag_of(line)) and tag.record == "header" and tag.version > VERSION:
        message = f"it is in format {tag.version}, and this healthguard reads up to {VERSION}; use a later healthguard"
        raise InputError(Problem(file, number, message))
    try:
        decoded: AnyLine = _LINE_DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        try:
            # It may be a report that has `record` among its unknown keys.
            return decode_report(line)
        except ValueError:
            raise ValueError(f"not a line of a recording: {error}") from None
    return decoded


def _tag_of(line: str) -> _RecordTag | None:
    try:
        return msgspec.json.decode(line, type=_RecordTag)
    except (ValueError, RecursionError):
        return None
