"""Gives the table of `dcgmi diag` the layout of `dcgmi diag -j`, so that both are judged alike."""

import re
from collections.abc import Iterator
from typing import Any

_START = re.compile(r"\| *+Diagnostic *+\| *+Result|\| (?:Pass|Fail) - (?:All|GPU)")
_ROW = re.compile(r"\s*+\|(?P<label>[^|]{1,60}+)\| ?(?P<value>[^|]{0,300}+)\|?\s*+")
_CATEGORY = re.compile(r"\s*+[|+]-{3,}+ ++(\w++) ++-")
_END = re.compile(r"\s*+\+-++\+-++\+")
_STATUS = re.compile(
    r"(?:GPU ?(?P<gpu>\d{1,3}): )?(?P<status>Pass|Fail|Warn|Skip|Not Run)\b"
    r"(?: - (?:(?P<all>All)|GPUs?:? (?P<gpus>\d{1,3}(?:, ?\d{1,3})*+)))?"
)
_MESSAGE = re.compile(r"(?P<kind>Warning|Error|Info)(?:: GPU ?(?P<gpu>\d{1,3}))?\b")
_WIDTH = 45
"""dcgmi breaks a message after this many characters, even inside a word."""

_Entry = dict[str, Any]


def table_documents(text: str, causes: list[str]) -> Iterator[_Entry]:
    """One document for all tables in the text. Adds to `causes` what cannot be judged."""
    if not (start := _START.search(text)):
        return
    categories: list[_Entry] = [{"tests": []}]
    results: list[_Entry] = []
    gpus, is_open = "", False
    for label, value in _rows(text[text.rfind("\n", 0, start.start()) + 1 :]):
        if value is None:
            is_open = bool(label)
            categories.append({"category": label, "tests": []})
        elif (label, value) == ("Diagnostic", "Result"):
            is_open = True
        elif label == "GPU Device IDs Detected":
            gpus = ",".join(map(str, range(value.count(",") + 1)))
        elif message := _MESSAGE.match(label):
            if message["kind"] != "Info" and not _explain(results, value, message["gpu"]):
                causes.append(f"DCGM says: {value}")
        elif status := _STATUS.match(value):
            if label:
                results = []
                categories[-1]["tests"].append({"name": label, "results": results})
            elif status["gpu"]:
                # DCGM 4 gives a test's summary, and then each GPU's result.
                summary: _Entry = {"status": status["status"], "gpu_ids": "", "warnings": []}
                results[:] = [one for one in results if one != summary]
            # A single GPU may be any that was chosen with -i. Its message names it.
            is_known = status["all"] and ("," in gpus or status["status"] == "Pass")
            ids = status["gpu"] or status["gpus"] or (gpus if is_known else "")
            results.append({"status": status["status"], "gpu_ids": ids, "warnings": []})
            if status["gpu"]:
                results[-1]["entity_id"] = ids
    if is_open:
        causes.append("dcgmi's table is cut off")
    yield {"DCGM Diagnostic": {"test_categories": categories}}


def _explain(results: list[_Entry], message: str, gpu: str | None) -> bool:
    """Gives a message to the result that it is about. False if it follows no result."""
    own = [one for one in results if one["gpu_ids"] == gpu]
    for result in (own or [one for one in results if one["status"] in ("Fail", "Warn")])[-1:]:
        result["warnings"].append(message)
    return bool(results)


def _rows(text: str) -> list[tuple[str, str | None]]:
    """Each label and value, with a message's lines joined. A category has no value, and the table's end no label."""
    rows: list[tuple[str, list[str] | None]] = []
    for line in text.split("\n"):
        if category := _CATEGORY.match(line):
            rows.append((category[1], None))
        elif _END.match(line):
            rows.append(("", None))
        elif row := _ROW.fullmatch(line):
            label, value = row["label"].strip(), row["value"]
            part = value[:_WIDTH] if len(value) == _WIDTH + 2 and value.endswith("  ") else f"{value} "
            if not label and rows and (parts := rows[-1][1]) and not _STATUS.match(value):
                parts.append(part)
            else:
                rows.append((label, [part]))
    return [(label, " ".join("".join(parts).split()) if parts else None) for label, parts in rows]
