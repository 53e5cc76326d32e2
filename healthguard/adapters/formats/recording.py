"""Turns the text of one recording into entries.

A file that starts with a header was written by the controller. It may have been cut off anywhere, so a line that cannot
be read is skipped with a warning. Any other file is plain JSON Lines, in which such a line is an error.
"""

from collections.abc import Callable, Iterable, Iterator

import msgspec

from healthguard.adapters.formats.reports import decode_report, explain_line_error
from healthguard.model.errors import InputError, Problem
from healthguard.model.recording import VERSION, Entry, Header, Note
from healthguard.vendors.readings import is_prompt

MAX_LINE = 16 * 2**20
"""The caller must pass in no more than this many characters of a line at once."""
MAX_WARNINGS = 5
_NOTE = msgspec.json.Decoder(Note)


class _RecordTag(msgspec.Struct):
    record: str
    version: int = VERSION


def read_entries(lines: Iterable[str], file: str, warn: Callable[[Problem], None]) -> Iterator[tuple[int, Entry]]:
    """Each entry with its line number. Raises InputError."""
    recorded, skipped = False, 0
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
            if not recorded:
                raise InputError(Problem(file, number, explain_line_error(line, str(error)))) from None
            # A last line without its end is where the file was cut.
            if raw.endswith("\n") and (skipped := skipped + 1) <= MAX_WARNINGS:
                warn(Problem(file, number, f"the line is left out: {error}"))
            continue
        recorded = recorded or isinstance(entry, Header)
        yield number, entry
    if skipped > MAX_WARNINGS:
        warn(Problem(file, None, f"{skipped} lines in all are left out"))


def _entry(line: str, file: str, number: int) -> Entry:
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
        note: Note = _NOTE.decode(line)
    except (ValueError, RecursionError) as error:
        try:
            # To a report, `record` is one more unknown key.
            return decode_report(line)
        except ValueError:
            raise ValueError(f"not a line of a recording: {error}") from None
    return note


def _tag_of(line: str) -> _RecordTag | None:
    try:
        return msgspec.json.decode(line, type=_RecordTag)
    except (ValueError, RecursionError):
        return None
