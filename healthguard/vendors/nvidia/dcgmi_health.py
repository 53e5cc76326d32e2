"""The output of `dcgmi health -c`, as a table or with `-j`. The layouts are from dcgmi's `Health.cpp`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from healthguard.model.errors import Problem
from healthguard.model.report import Gpu, Report
from healthguard.model.text import one_line
from healthguard.vendors.base import CAVEAT, Parsed
from healthguard.vendors.json_output import documents
from healthguard.vendors.nvidia.dcgm_health import UNHEALTHY, WARNING, health_variant

SOURCE = "dcgmi health"

_RESULTS = {"Warning": 10, "Failure": 20}
_OVERALL = re.compile(r'Overall Health(?:" *+:\s*+\{\s*+"value")?[\s|:"]++(Healthy|Warning|Failure|Internal error)')
_ROW = re.compile(r"\| *+(?P<label>[^|\n]{0,60}+)\| *+(?P<value>[^|\n]{0,300}+)\|")
_CODES = {"XID": "XID_ERROR", "IMEX": "IMEX"}
"""dcgmi prints no error code, so a word of the message stands for it."""


@dataclass
class _Incident:
    group: str
    index: str
    system: str
    result: str
    message: str = ""


def parse_health(text: str, node: str, file: str) -> Parsed:
    """Several runs in one text add up, because DCGM forgets an incident after a minute."""
    overall = list(_OVERALL.finditer(text))
    if not overall or not ("Health Monitor Report" in text or '"body"' in text or "| Overall Health" in text):
        return Parsed([])
    problems: list[Problem] = []
    incidents = list(_in_tables(text, overall))
    for document in documents(text, _OVERALL, file, problems):
        incidents += _in_json(document)
    signals: dict[int, dict[str, float]] = {}
    notes: dict[str, list[str]] = {}
    for one in incidents:
        said = f"DCGM says of {one.group} {one.index}: {one.system}: {one.result}: {one.message.strip()}"
        code = next((code for word, code in _CODES.items() if word in one.message.upper()), "")
        variant, result = health_variant(one.system.removesuffix(" system"), code, None), _RESULTS[one.result]
        signal = "vendor_unhealthy" if UNHEALTHY[variant](result) else "vendor_warning"
        if not (UNHEALTHY[variant](result) or WARNING[variant](result)):
            notes.setdefault(CAVEAT, []).append(f"{said.rstrip('.')}. Healthy GPUs get this too.")
        elif one.group == "GPU":
            signals.setdefault(int(one.index), {})[signal] = 1.0
            notes.setdefault(signal, []).append(said)
        else:
            problems.append(Problem(file, None, one_line(said)))
    if not incidents and (bad := next((found for found in overall if found[1] != "Healthy"), None)):
        line = text.count("\n", 0, bad.start()) + 1
        return Parsed([], [Problem(file, line, f"`dcgmi health` says '{bad[1]}', and its details cannot be read")])
    notes.setdefault(CAVEAT, ["`dcgmi health` shows only what its watches have seen, and names no healthy GPU."])
    # That DCGM answers shows that the driver works.
    report = Report(node, source=SOURCE, signals={"driver_failed": 0.0})
    report.gpus = [Gpu(index=index, signals=dict(own)) for index, own in sorted(signals.items())] or None
    report.notes = {name: one_line(" ".join(dict.fromkeys(texts))) for name, texts in notes.items()}
    return Parsed([report], problems[:20])


def _in_tables(text: str, starts: list[re.Match[str]]) -> Iterator[_Incident]:
    for start, following in zip(starts, [*starts[1:], None], strict=True):
        table = text[start.end() : following.start() if following else None].partition("\n")[2].partition("+---")[0]
        group, index, found = "", "", list[_Incident]()
        for row in _ROW.finditer(table):
            label, value = row["label"].strip().removeprefix("-> "), row["value"].strip()
            if not label and found:
                found[-1].message += f"{value} "
            elif re.fullmatch("[0-9]{1,3}", label):
                index = label
            elif value in _RESULTS and index:
                found.append(_Incident(group, index, label, value))
            elif label and not row["label"].startswith("->"):
                group, index = label, ""
        yield from found


def _in_json(document: Any) -> Iterator[_Incident]:
    for group, entities in _members(document, "body").items():
        for index, entity in _members(entities, "children").items():
            for system, incident in _members(_members(entity, "children").get("Errors"), "children").items():
                result = incident.get("value") if isinstance(incident, dict) else None
                if re.fullmatch("[0-9]{1,3}", index) and str(result) in _RESULTS:
                    lines = incident.get("overflow")
                    message = " ".join(map(str, lines)) if isinstance(lines, list) else ""
                    yield _Incident(group, index, system, str(result), message)


def _members(value: Any, key: str) -> dict[str, Any]:
    found = value.get(key) if isinstance(value, dict) else None
    return found if isinstance(found, dict) else {}
