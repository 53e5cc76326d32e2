"""Writes a slice of a recording as the `nodes`, `jobs` and `events` of a policy test."""

import json
import math
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from healthguard.catalogue import depends_on_text
from healthguard.core.queries.offline import SubjectCopy
from healthguard.model.hosts import fold
from healthguard.model.report import Job
from healthguard.model.signals import Scope, Unit
from healthguard.model.text import format_exact_duration, one_line
from healthguard.model.workloads import is_server
from healthguard.tools.extract.recording_slice import PRESENT, RecordedEvent, RecordingSlice, SubjectHistory

Section = dict[str, Any]


class Resolution(NamedTuple):
    every: int
    """A sample is kept for one in this many intervals."""
    digits: int
    """Significant digits. Counters keep all of theirs."""


def given(**keys: object) -> Section:
    return {key: value for key, value in keys.items() if value not in (None, "", {}, [], ())}


def series_text(values: list[float | None], step: float) -> str:
    """Writes repeats and steady rises in the short form. A last value is written once, because it stays."""
    while len(values) > 1 and values[-1] == values[-2]:
        values.pop()
    words, at = [], 0
    while at < len(values):
        first, count, change = values[at], 1, 0.0
        if first is not None and first.is_integer() and (second := values[min(at + 1, len(values) - 1)]) is not None:
            change = second - first if second.is_integer() else 0.0
        while at + count < len(values) and values[at + count] == (first if first is None else first + change * count):
            count += 1
        count = count if count > (4 if change else 2) else 1
        word = "_" if first is None else _exact(first)
        if count > 1:
            word += f"{'+' * (change > 0)}{_exact(change)}" if change else ""
            word += f"x{format_exact_duration(count * step)}"
        words.append(word)
        at += count
    return " ".join(words)


def _exact(value: float) -> str:
    return repr(value).removesuffix(".0")


def gpu_name(gpu: SubjectCopy) -> str | int:
    identity = gpu.identity
    alone = sum(other.identity.index == identity.index for other in gpu.node.gpus) == 1
    return identity.index if identity.index is not None and alone else identity.subject


class PolicyTestWriter:
    def __init__(self, recording: RecordingSlice, resolution: Resolution) -> None:
        self._recording, self._resolution = recording, resolution
        self.step = resolution.every * recording.timing.interval
        self._selectors = [one for rule in recording.rules for one in (rule.match, rule.exclude) if one]
        self._nodes = {one.subject.key: one for one in sorted(self._of(Scope.NODE), key=lambda one: one.subject.name)}
        self._gpus = self._of(Scope.GPU)

    def _of(self, scope: Scope) -> list[SubjectHistory]:
        return [one for one in self._recording.histories.values() if one.subject.scope is scope]

    def sections(self) -> Section:
        alike: dict[str, tuple[Section, list[str]]] = {}
        for node in self._nodes.values():
            section = self._node(node)
            alike.setdefault(json.dumps(section), (section, []))[1].append(node.subject.name)
        nodes = [{"name": fold(names), **section} for section, names in alike.values()]
        return given(nodes=nodes, jobs=self._jobs(), events=self._events())

    def _values(self, samples: Mapping[int, float], bridge: int) -> list[float | None]:
        """A gap of up to `bridge` steps is filled with the value before it, which was not stale yet."""
        values: list[float | None] = [None] * self._recording.steps
        steps = sorted(samples)
        for step, following in zip(steps, [*steps[1:], len(values)], strict=False):
            count = following - step if following - step <= bridge else self._resolution.every
            count = min(count, following - step)
            values[step : step + count] = [samples[step]] * count
        return values[:: self._resolution.every]

    @property
    def _steps_until_stale(self) -> int:
        return math.floor(self._recording.timing.stale_after / self._recording.timing.interval)

    def _signals(self, history: SubjectHistory) -> Section:
        signals = {}
        for name, samples in sorted(history.series.items()):
            if signal := self._recording.policy.registry.find(history.subject.scope, name):
                digits = 17 if signal.unit is Unit.COUNTER else self._resolution.digits
                values = [one and float(f"{one:.{digits}g}") for one in self._values(samples, self._steps_until_stale)]
                if any(one is not None for one in values):
                    signals[name] = _plain(series_text(values, self.step))
        return signals

    def _presence(self, history: SubjectHistory) -> str | float | None:
        samples, is_node = history.series.get(PRESENT, {}), history.subject.scope is Scope.NODE
        first_report = min(self._nodes[history.subject.key].series.get(PRESENT, {}), default=0)
        values = [float(bool(one)) for one in self._values(samples, self._steps_until_stale if is_node else 1)]
        if not is_node and min(samples, default=math.inf) <= first_report:
            late = values.index(1) if 1 in values else 0
            values[:late] = [1.0] * late
        elif is_node and values[1:2] == [1]:
            values[0] = 1.0
        return None if all(values) else _plain(series_text(list(values), self.step))

    def _node(self, node: SubjectHistory) -> Section:
        node_key, selectors = node.subject.key, self._selectors
        facts = self._recording.facts(node_key)
        keys = {key for one in selectors for key in one.labels}
        ports = [one for one in self._of(Scope.PORT) if one.subject.key == node_key]
        gpus = [gpu for gpu in self._gpus if gpu.subject.key == node_key]
        known = any(jobs is not None for gpu in gpus for _, jobs in gpu.jobs)
        return given(
            labels={key: value for key, value in facts.labels.items() if key in keys},
            partition=list(facts.partitions) if any(one.partition for one in selectors) else None,
            feature=list(facts.features) if any(one.feature for one in selectors) else None,
            versions=given(driver=self._recording.first_versions.get(node_key, {}).get("driver")),
            reporting=self._presence(node),
            jobs_known=known if known != any(jobs for gpu in self._gpus for _, jobs in gpu.jobs) else None,
            signals=self._signals(node),
            gpus=self._grouped(gpus),
            ports=[self._port(port) for port in ports],
        )

    def _grouped(self, gpus: Iterable[SubjectHistory]) -> list[Section]:
        """What several GPUs share is written once, with a range."""
        odd, shared = [], dict[tuple[str, str, Any], list[int]]()
        for gpu in gpus:
            identity, name = gpu.subject.identity, gpu_name(gpu.subject)
            keys, signals = given(model=identity.model, listed=self._presence(gpu)), self._signals(gpu)
            if isinstance(name, str):
                odd.append(given(index=identity.index, uuid=identity.uuid, pci=identity.pci, **keys, signals=signals))
                continue
            for group, pairs in (("", keys if keys or signals else {"": None}), ("signals", signals)):
                for key, value in pairs.items():
                    shared.setdefault((group, key, value), []).append(name)
        entries: dict[str, Section] = {}
        for (group, key, value), indexes in sorted(shared.items(), key=lambda item: (-len(item[1]), sorted(item[1]))):
            entry = entries.setdefault(text := _ranges(indexes), {"index": _plain(text)})
            if key:
                (entry.setdefault(group, {}) if group else entry)[key] = value
        return [*entries.values(), *odd]

    def _port(self, port: SubjectHistory) -> Section:
        layer = port.subject.link_layer if port.subject.link_layer in ("infiniband", "ethernet") else None
        keys = given(model=port.subject.model, link_layer=layer, listed=self._presence(port))
        return given(name=port.subject.name, **keys, signals=self._signals(port))

    def _jobs(self) -> list[Section]:
        """Users and jobs' names are left out, because a test is shared more widely than a recording."""
        recording = self._recording
        spans: dict[tuple[str, str | None, bool, str | None, int, int | None, str], list[SubjectCopy]] = {}
        for gpu in self._gpus:
            since: dict[tuple[str, str | None, bool, str | None], int] = {}
            for step, jobs in [*gpu.jobs, (None, None)]:
                held = {(job.id, job.team, job.standby, _workload(job)) for job in jobs or ()}
                for job in sorted(since.keys() - held, key=str):
                    spans.setdefault((*job, since.pop(job), step, gpu.subject.node.name), []).append(gpu.subject)
                since |= dict.fromkeys(held - since.keys(), step or 0)
        signals = {one.subject.name: self._signals(one) for one in self._of(Scope.JOB)}
        return [
            given(id=job, team=team, standby=standby or None, workload=kind)
            | given(nodes=node, gpus=[gpu_name(gpu) for gpu in gpus])
            | ({"from": format_exact_duration(first * recording.timing.interval)} if first else {})
            | given(
                until=last and format_exact_duration(last * recording.timing.interval), signals=signals.pop(job, None)
            )
            for (job, team, standby, kind, first, last, node), gpus in sorted(spans.items(), key=lambda one: one[0][4])
        ]

    def _events(self) -> list[Section]:
        events = []
        known = [one for one in self._recording.events if one.node in self._nodes]
        for section, run in groupby(known, self._event):
            times = [format_exact_duration(one.time - self._recording.origin) for one in run]
            events.append({"at": times if times[1:] else times[0], **section})
        return events

    def _event(self, recorded: RecordedEvent) -> Section:
        event, gpu = recorded.event, recorded.gpu
        kind: Section | None = {"xid": event.code} if event.kind == "xid" and event.code is not None else None
        needs_text = depends_on_text(event.kind, event.code)
        return given(
            node=self._nodes[recorded.node].subject.name,
            gpu=gpu and gpu_name(gpu.subject),
            **(kind or {"kind": event.kind, "code": event.code}),
            text=one_line(event.text, 1000) if needs_text and event.text else None,
            count=event.count if event.count > 1 else None,
            versions=given(driver=recorded.versions.get("driver")),
        )


def _plain(text: str) -> str | float:
    """A lone number needs no quotes."""
    try:
        number: float = json.loads(text)
    except ValueError:
        return text
    return number


def _ranges(indexes: list[int]) -> str:
    runs = [[index for _, index in run] for _, run in groupby(enumerate(sorted(indexes)), lambda one: one[1] - one[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _workload(job: Job) -> str | None:
    """It is written only where the id alone would say something else."""
    server = is_server(job)
    return None if server in (None, is_server(Job(job.id))) else "server" if server else "batch"
