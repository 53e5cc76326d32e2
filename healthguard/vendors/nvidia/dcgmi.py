"""Reads the output of `dcgmi diag -j`, and in a saved file also the table, from DCGM 2, 3 and 4.

After a repair, only a test that ran is proof: output that cannot be read, or in which every test was skipped, is a
failure. In a saved file, only a test that found a fault blames a GPU.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from healthguard.model.errors import Problem
from healthguard.model.repairs import StepResult
from healthguard.model.report import MAX_TEXT, Gpu, Report
from healthguard.model.text import one_line, plural
from healthguard.vendors.base import CAVEAT, Parsed
from healthguard.vendors.json_output import documents
from healthguard.vendors.nvidia.dcgmi_table import table_documents

SOURCE = "dcgmi"

_ROOTS = ("DCGM GPU Diagnostic", "DCGM Diagnostic")
_ROOT = re.compile(r'"DCGM (?:GPU )?Diagnostic"\s*+:')
_DOCUMENT = re.compile(r"^[ \t]*\{", re.MULTILINE)
_NOT_RUN = ("skip", "skipped", "not run")
_GPU = re.compile(r"\bGPU ?([0-9]{1,3})\b")
_SIGNALS = {"fail": "diagnostic_failed", "warn": "vendor_warning"}
_UNREADABLE = (ValueError, TypeError, AttributeError, RecursionError)

# These say that a test could not run as it should, and nothing about the GPU. The ids are `dcgmError_t`: files,
# libraries and settings; DCGM's own failures; tests that do not apply; memory that a job holds; a lowered power limit.
_SETUP_IDS = frozenset(
    {18, *range(20, 30), 32, 37, 47, 48, 49, 53, 55, 56, 60, 61, 67, 68, *range(72, 79), 82, *range(89, 94), 96, 97}
)
_SETUP_TESTS = re.compile(
    r"(?:deny|black)list|nvml library|cuda .*librar|permissions|persistence|environment|graphics proc", re.IGNORECASE
)
_SETUP_WORDS = re.compile(
    r"persistence mode|permission|out.of.memory|n't allocate|busy or unavailable|enforced power limit|user signal"
    r"|driver version is insufficient|unsupported display driver|mcutil|memory copy utili",
    re.IGNORECASE,
)


class _Message(NamedTuple):
    text: str
    error_id: object = None


class _Result(NamedTuple):
    test: str
    device: str
    status: str
    messages: tuple[_Message, ...]
    for_node: bool
    """Whether one result stands for all GPUs, as in the deployment tests before DCGM 4."""

    @property
    def failed(self) -> bool:
        return self.status not in ("pass", "warn", *_NOT_RUN)

    @property
    def message(self) -> str:
        return " ".join(message.text for message in self.messages)

    def __str__(self) -> str:
        what = {"fail": "failed", "warn": "warned"}.get(self.status, f"has the unknown status '{self.status}'")
        return f"{self.test} {what}{self.device and ' on '}{self.device}{self.message and ': '}{self.message}"


def judge_diagnostic(output: str) -> StepResult:
    """Never raises. Lines before and after the JSON are ignored."""
    try:
        start = _DOCUMENT.search(output)
        results, errors = _read(json.JSONDecoder(strict=False).raw_decode(output, start.end() - 1 if start else 0)[0])
    except _UNREADABLE:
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


def parse_diagnostic(text: str, node: str, file: str) -> Parsed:
    """Several runs in one text add up: a pass does not undo a failure, since it may be of other tests."""
    problems: list[Problem] = []
    results: list[_Result] = []
    causes: list[str] = []
    found = list(documents(text, _ROOT, file, problems)) if _ROOT.search(text) else []
    found += table_documents(text, causes)
    for document in found:
        try:
            more, errors = _read(document)
        except _UNREADABLE:
            causes.append("its JSON does not have the layout of `dcgmi diag -j`")
        else:
            results += (result for result in more if result.status not in _NOT_RUN)
            causes += (f"DCGM says: {error}" for error in errors)
    if not (results or causes or problems) and (found or _ROOT.search(text)):
        causes.append("DCGM ran no test" if found else "the start of dcgmi's JSON is missing")
    report = _report(results, node, causes)
    problems += (Problem(file, None, one_line(cause)) for cause in dict.fromkeys(causes))
    if results and not (report.gpus or problems):
        # Before DCGM 4, the tests of level 1 name no GPU when they pass. They do show that the driver works.
        report.gpus, report.signals = None, {"driver_failed": 0.0}
        if "Pass - All" not in text:
            report.notes.setdefault(CAVEAT, "DCGM ran only its deployment tests; -r 2 also tests the GPUs.")
    return Parsed([report] if report.gpus or report.signals else [], problems)


def _report(results: list[_Result], node: str, causes: list[str]) -> Report:
    """Adds to `causes` each failure that says nothing about a GPU."""
    tested = {index for result in results for index in _gpus(result.device)}
    passed = {index for result in results if result.status == "pass" for index in _gpus(result.device)}
    signals = {index: {_SIGNALS["fail"]: 0.0} for index in passed}
    notes: dict[str, list[str]] = {}
    for result in (one for one in results if one.status != "pass"):
        if not (signal := _SIGNALS.get(result.status)):
            causes.append(str(result))
            continue
        for message in result.messages or (_Message(""),):
            one = result._replace(messages=(message,))
            blamed = _gpus(result.device)
            if result.for_node and (named := _GPU.search(message.text)):
                blamed = [int(named[1])]
                one = one._replace(device=f"GPU {named[1]}")
            blamed = blamed if result.device or blamed else sorted(tested)
            if _is_setup(result.test, message):
                said = causes if result.failed else notes.setdefault(CAVEAT, [])
                said.append(f"DCGM could not test as it should, so no GPU is blamed: {one}")
            elif not blamed:
                causes.append(str(one))
            else:
                notes.setdefault(signal, []).append(str(one))
                for index in blamed:
                    signals.setdefault(index, {})[signal] = 1.0
    return Report(
        node,
        source=SOURCE,
        gpus=[Gpu(index=index, signals=dict(signals.get(index, {}))) for index in sorted(tested | signals.keys())],
        notes={name: _fitted(list(dict.fromkeys(texts))) for name, texts in notes.items()},
    )


def _fitted(texts: list[str]) -> str:
    """Each text gets its share of a note, so that a long message does not push out the next GPU and test."""
    return one_line("; ".join(one_line(text, max(MAX_TEXT // len(texts) - 2, 40)) for text in texts), MAX_TEXT)


def _is_setup(test: str, message: _Message) -> bool:
    by_id = isinstance(message.error_id, int) and message.error_id in _SETUP_IDS
    return by_id or bool(_SETUP_TESTS.match(test) or _SETUP_WORDS.search(message.text))


def _gpus(device: str) -> list[int]:
    found = re.fullmatch(r"GPU ([0-9]{1,3}(?:, ?[0-9]{1,3})*)", device)
    return [int(index) for index in found[1].split(",")] if found else []


def _read(document: Any) -> tuple[list[_Result], list[str]]:
    """The results, and the errors that stopped a run. Raises one of `_UNREADABLE` for another layout."""
    runs = [run[key] for run in (document, *document.get("iterations", ())) for key in _ROOTS if key in run]
    errors = [one.text for part in (document, *runs) for one in _messages(part.get("runtime_error"))]
    return [result for run in runs for result in _results(run)], errors


def _results(run: Any) -> Iterator[_Result]:
    for category in run.get("test_categories") or ():
        deployment = category.get("category") == "Deployment"
        for test in filter(None, category.get("tests") or ()):
            name = one_line(str(test.get("name", "a test")), 80)
            results = [_result(name, entry, deployment) for entry in filter(None, test.get("results") or ())]
            yield from results
            # DCGM 4 puts the results that concern no single GPU in the summary. Its `info` explains no failure.
            if "test_summary" in test:
                summary = _result(name, test["test_summary"], deployment)
                is_news = test["test_summary"].get("warnings") and not any(
                    one.status == summary.status and summary.message in one.message for one in results
                )
                if is_news or not any(one.status == summary.status for one in results):
                    yield summary


def _result(test: str, entry: Any, deployment: bool) -> _Result:
    number = next((str(entry[key]) for key in ("entity_id", "gpu_id", "gpu_ids") if key in entry), "")
    # DCGM writes -1, signed or not, for "no GPU in particular".
    device = "" if number in ("", "-1", str(2**32 - 1)) else f"{entry.get('entity_group', 'GPU')} {number}"
    for_node = not device or "," in device or (deployment and "entity_id" not in entry)
    messages = tuple(_messages(entry.get("warnings") or entry.get("info")))
    return _Result(test, device, str(entry.get("status")).lower(), messages, for_node)


def _messages(value: object, error_id: object = None) -> Iterator[_Message]:
    """A message is a string, an object with one under `warning` or `warnings`, or a list of either."""
    if isinstance(value, list):
        for one in value:
            yield from _messages(one, error_id)
    elif isinstance(value, dict):
        yield from _messages(value.get("warning") or value.get("warnings"), value.get("error_id"))
    elif value:
        yield _Message(one_line(str(value), 400), error_id)
