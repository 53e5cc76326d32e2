"""Splits a saved log into entries, including those that take several lines.

Those are the journal's JSON, verbose and export forms, `dmesg --json`, and a message that continues on indented lines.
One file can mix the forms. The journal's binary files are not read.
"""

import json
import re
from collections.abc import Iterator, Mapping

from healthguard.adapters.formats.log_lines import LineOrigin, LogLine, read_line, without_grep

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,30}[mK]")
_HOST = re.compile(r"\w[\w.:-]{0,252}")
_BOOT_ID = re.compile(r"[\w-]{1,64}")

# journalctl lines the rest of a message up under its start. A smaller indent comes from pasting.
_SHORTEST_PREFIX = 8

_JSON_OPENS = ("{", "[{", "},{")
_JSON_INSIDE = re.compile(r'\s*+"|\s++[\d\]]')
_FIRST_FIELD = re.compile(r"(?:__CURSOR|__REALTIME_TIMESTAMP|_BOOT_ID|_HOSTNAME|_TRANSPORT|MESSAGE)=")
_VERBOSE_HEADER = re.compile(r"\S{1,10} (?P<clock>\d{4}-\d\d-\d\d \S{8,18}) \S{1,8} \[s=")
_FIELD = re.compile(r"([A-Z_][A-Z0-9_]{0,63})(?:=|$)")


def read_entries(text: str) -> Iterator[LogLine]:
    """Every entry that is not blank, with the number of the line that it starts on."""
    rows = _COLOUR.sub("", text).replace("\xa0", " ").split("\n")
    head: LogLine | None = None
    head_indent = position = 0
    while position < len(rows):
        start, row = position, rows[position]
        position += 1
        # A crash leaves a run of NULs before the next line of a syslog file.
        body = row.lstrip(" \t\x00\x1e")
        if not body:
            continue
        indent = len(row) - len(row.lstrip(" \t"))
        line: LogLine | None
        if body.rstrip() in _JSON_OPENS:
            line, position = _pretty_json(rows, position)
        elif header := _VERBOSE_HEADER.match(body):
            line, position = _fields(rows, position, header["clock"])
        elif _FIRST_FIELD.match(row, indent):
            line, position = _fields(rows, start, "")
        elif head and head.origin is LineOrigin.PROGRAM and indent > head_indent + _SHORTEST_PREFIX:
            continue
        else:
            line = _json_line(body) or read_line(body.rstrip())
            if line.origin is not LineOrigin.UNMARKED or indent <= head_indent:
                head, head_indent = line, indent
        if line:
            line.number = start + 1
            yield line


def _json_line(body: str) -> LogLine | None:
    if '"MESSAGE"' not in body:
        return None
    body = body.removeprefix("data: ").removeprefix("[").rstrip(",] \t")
    return _from_json(next((rest for rest in without_grep(body) if rest.startswith("{")), ""))


def _pretty_json(rows: list[str], start: int) -> tuple[LogLine | None, int]:
    end = start
    while end < len(rows) and _JSON_INSIDE.match(rows[end]):
        end += 1
    return _from_json("{" + "".join(rows[start:end]) + "}"), end


def _from_json(text: str) -> LogLine | None:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    if isinstance(fields.get("msg"), str) and ("pri" in fields or "fac" in fields):
        return LogLine(fields["msg"].strip(), LineOrigin.KERNEL)
    return _from_fields({key: _journal_text(value) for key, value in fields.items()}, "")


def _journal_text(value: object) -> str:
    """The journal writes a value that is not printable as a list of bytes."""
    if isinstance(value, list) and all(isinstance(byte, int) and 0 <= byte < 256 for byte in value):
        return bytes(value).decode(errors="replace")
    return value if isinstance(value, str) else ""


def _fields(rows: list[str], start: int, clock: str) -> tuple[LogLine | None, int]:
    """One entry of `NAME=value` lines: indented in the verbose form, and ended by a blank line in the export form."""
    fields: dict[str, list[str]] = {}
    value: list[str] = []
    indent = len(rows[start]) - len(rows[start].lstrip(" \t")) if start < len(rows) else 0
    end, runs_on = start, False
    while end < len(rows) and not rows[end][:indent].strip():
        row = rows[end]
        if field := _FIELD.match(row, indent):
            if fields and (not rows[end - 1] or (field[1] == "MESSAGE" and "MESSAGE" in fields)):
                break
            value = [row[field.end() :]]
            fields.setdefault(field[1], value)
            # The export form gives a value with line breaks as a bare name, eight bytes of length, and the lines.
            runs_on = indent > 0 or not field[0].endswith("=")
        elif runs_on and not _VERBOSE_HEADER.match(row.lstrip()):
            value.append(row.rpartition("\x00")[2])
        else:
            break
        end += 1
    return _from_fields({name: "\n".join(parts).strip() for name, parts in fields.items()}, clock), end


def _from_fields(fields: Mapping[str, str], clock: str) -> LogLine | None:
    if "MESSAGE" not in fields:
        return None
    if "_TRANSPORT" in fields:
        from_kernel = fields["_TRANSPORT"] == "kernel"
    else:
        from_kernel = "_PID" not in fields and fields.get("SYSLOG_IDENTIFIER", "kernel") == "kernel"
    host, boot_id = fields.get("_HOSTNAME", ""), fields.get("_BOOT_ID", "")
    return LogLine(
        fields["MESSAGE"].strip(),
        LineOrigin.KERNEL if from_kernel else LineOrigin.PROGRAM,
        host if _HOST.fullmatch(host) else None,
        clock=fields.get("__REALTIME_TIMESTAMP", clock),
        boot_id=boot_id if _BOOT_ID.fullmatch(boot_id) else None,
    )
