"""Reports as JSON: one in a request's body, or one to a line in a recording."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

import msgspec

from healthguard.model.errors import InputError, Problem
from healthguard.model.report import MAX_TEXT, Report
from healthguard.vendors.readings import is_prompt

MAX_VALUES = 131_072
"""Counted by commas before decoding, because three bytes of JSON can take a hundred bytes of memory."""

_DECODER = msgspec.json.Decoder(Report)
_OPENS = re.compile(r"\s*+(?:\[\s*+)?\{")
_NOT_FINITE = re.compile(rb"NaN|Infinity")
_BYTE = re.compile(r" \(byte (\d+)\)")


class TooLarge(ValueError):
    """A report is past a limit."""


def decode_report(data: bytes | str) -> Report:
    """Raises ValueError, with a text that can be shown to the sender."""
    if len(data) > MAX_VALUES and (data.count(b",") if isinstance(data, bytes) else data.count(",")) >= MAX_VALUES:
        raise TooLarge(f"a report may have at most {MAX_VALUES:,} values")
    try:
        report = _DECODER.decode(data)
    except msgspec.ValidationError as error:
        if "`$.node`" in str(error):
            raise ValueError("`node` must be a host name: up to 253 characters, without spaces") from None
        raise ValueError(f"not a report: {error}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(_not_json(data, error)) from None
    for event in report.events:
        # An unknown kind is not a fault. Normalise the spelling, so that `XID` is not ignored as unknown.
        event.kind = unicodedata.normalize("NFKC", event.kind).strip().rstrip(".").lower()[:MAX_TEXT]
        if not event.kind:
            raise ValueError("not a report: an event's `kind` is empty")
    return report


def _not_json(data: bytes | str, error: Exception) -> str:
    where = _BYTE.search(str(error))
    raw = data if isinstance(data, bytes) else data.encode(errors="replace")
    if where and _NOT_FINITE.search(raw, max(0, int(where[1]) - 1), int(where[1]) + 9):
        return "not valid JSON: it has no NaN or Infinity; write null for a value that is unknown"
    return f"not valid JSON: {str(error).removeprefix('JSON is malformed: ')}"


def read_lines(lines: Iterable[str], file: str) -> Iterator[tuple[int, Report]]:
    """Each report of a JSON Lines file with its line number. Raises InputError."""
    for number, line in enumerate(lines, 1):
        line = line.lstrip("\ufeff").strip()
        if line and not is_prompt(line):
            try:
                report = decode_report(line)
            except ValueError as error:
                raise InputError(Problem(file, number, explain_line_error(line, str(error)))) from None
            yield number, report


def explain_line_error(line: str, error: str) -> str:
    if line.startswith("["):
        return "this is a JSON list; give one report to a line, as `jq -c '.[]'` writes them"
    if "truncated" in error:
        return "the line ends in the middle of a report; remove it if it was cut off, or put each report on one line"
    return error


def looks_like_reports(text: str) -> bool:
    if '"node"' not in text[:65536]:
        return False
    head = "\n".join(line for line in text[:65536].split("\n") if not is_prompt(line))
    return bool(_OPENS.match(head)) and '"node"' in head and '"MESSAGE"' not in head


def parse_reports(text: str, file: str) -> list[Report]:
    """One report to a line, or one document laid out in any way: a report, a list of them, or `{"nodes": [...]}`."""
    lines = ["" if is_prompt(line) else line for line in text.split("\n")]
    body = "\n".join(lines)
    try:
        document = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        first = body.lstrip().partition("\n")[0].rstrip()
        if first.endswith("}"):
            return [report for _, report in read_lines(lines, file)]
        where = _BYTE.search(str(error))
        line = body.encode()[: int(where[1])].count(b"\n") + 1 if where else None
        raise InputError(Problem(file, line, _BYTE.sub("", _not_json(body, error)))) from None
    if isinstance(document, dict) and "node" not in document:
        if "controller" in document:
            raise InputError(Problem(file, None, "this is a controller's status, which has its verdicts already"))
        document = document.get("nodes", document)
    entries = document if isinstance(document, list) else [document]
    reports = []
    for number, entry in enumerate(entries, 1):
        try:
            reports.append(decode_report(msgspec.json.encode(entry)))
        except ValueError as error:
            raise InputError(Problem(file, None, f"entry {number}: {error}" if entries[1:] else str(error))) from None
    return reports
