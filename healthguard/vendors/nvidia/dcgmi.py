"""Decides from the output of `dcgmi diag -j` whether the diagnostic passed. It reads DCGM 2, 3 and 4.

Only a test that ran is proof. Output that cannot be read, or in which every test was skipped, is a failure.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from healthguard.model.repairs import StepResult
from healthguard.model.text import one_line, plural

_ROOTS = ("DCGM GPU Diagnostic", "DCGM Diagnostic")
_DOCUMENT = re.compile(r"^[ \t]*\{", re.MULTILINE)
_NOT_RUN = ("skip", "skipped", "not run")


class _Result(NamedTuple):
    test: str
    device: str
    status: str
    message: str

    @property
    def failed(self) -> bool:
        return self.status not in ("pass", "warn", *_NOT_RUN)

    def __str__(self) -> str:
        what = {"fail": "failed", "warn": "warned"}.get(self.status, f"has the unknown status '{self.status}'")
        return f"{self.test} {what}{self.device and ' on '}{self.device}{self.message and ': '}{self.message}"


def judge_diagnostic(output: str) -> StepResult:
    """Never raises. Lines before and after the JSON are ignored."""
    try:
        start = _DOCUMENT.search(output)
        document = json.JSONDecoder(strict=False).raw_decode(output, start.end() - 1 if start else 0)[0]
        runs = [run[key] for run in (document, *document.get("iterations", ())) for key in _ROOTS if key in run]
        errors = [_words(part["runtime_error"]) for part in (document, *runs) if part.get("runtime_error")]
        results = [result for run in runs for result in _results(run)]
    except (ValueError, TypeError, AttributeError, RecursionError):
        return StepResult(False, f"its output is not that of `dcgmi diag -j`: {one_line(output, 300) or 'it is empty'}")
    failures = [str(result) for result in results if result.failed] + [f"DCGM says: {error}" for error in errors]
    if failures:
        return StepResult(False, one_line("; ".join(dict.fromkeys(failures)), 1500))
    ran = {result.test for result in results if result.status not in _NOT_RUN}
    if not ran:
        return StepResult(False, "DCGM ran no test")
    skipped = {result.test for result in results} - ran
    note = f"{plural(len(ran), 'test')} passed" + (f", {len(skipped)} skipped" if skipped else "")
    return StepResult(True, one_line("; ".join([note, *(str(one) for one in results if one.status == "warn")]), 1500))


def _results(run: Any) -> Iterator[_Result]:
    for category in run.get("test_categories") or ():
        for test in filter(None, category.get("tests") or ()):
            name = str(test.get("name", "a test"))
            results = [_result(name, entry) for entry in test.get("results") or ()]
            yield from results
            # DCGM 4 puts the results that concern no single GPU in the summary.
            if "test_summary" in test:
                summary = _result(name, test["test_summary"])
                if not any(one.status == summary.status and (one.message or not summary.message) for one in results):
                    yield summary


def _result(test: str, entry: Any) -> _Result:
    number = next((entry[key] for key in ("entity_id", "gpu_id", "gpu_ids") if key in entry), "")
    device = "" if number == "" else f"{entry.get('entity_group', 'GPU')} {number}"
    return _Result(test, device, str(entry.get("status")).lower(), _words(entry.get("warnings") or entry.get("info")))


def _words(value: object) -> str:
    """A message is a string, an object with one under `warning`, or a list of either."""
    if isinstance(value, list):
        return " ".join(map(_words, value))
    return _words(value.get("warning")) if isinstance(value, dict) else one_line(str(value or ""), 400)
