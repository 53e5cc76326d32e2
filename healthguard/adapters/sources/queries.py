"""A site's own PromQL as signals: the settings of a query, and which subject each series of its result is about.

The query is sent as it is written. Only Prometheus can tell whether it is valid.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Self

from pydantic import AfterValidator, Field, PrivateAttr

from healthguard.adapters.formats.exporter_labels import JOB_LABELS, NODE_LABELS, first_host, target_of
from healthguard.adapters.sources.base import Period
from healthguard.model.errors import did_you_mean
from healthguard.model.samples import Combine, JobReport, Sample, Samples, usual_combine
from healthguard.model.signals import Registry, Scope, Signal, Unit, is_measured
from healthguard.model.text import one_line
from healthguard.yamlconf.fields import Section

Labels = Mapping[str, str]

_DEFAULT_LABELS = {
    "job": ("slurm_job_id", "job_id", *JOB_LABELS),
    "namespace": ("exported_namespace", "namespace"),
    "pod": ("exported_pod", "pod", "pod_name", "job_name"),
    "rank": ("rank", "global_rank"),
    "node": ("Hostname", "hostname", *NODE_LABELS),
    "uuid": ("UUID", "uuid", "gpu_uuid"),
    "index": ("gpu", "gpu_id", "index"),
    "device": ("device",),
    "port": ("port",),
}
_ROLES = {
    Scope.JOB: ("job", "namespace", "pod", "rank"),
    Scope.NODE: ("node",),
    Scope.GPU: ("uuid", "node", "index"),
    Scope.PORT: ("node", "device", "port"),
}


def _label_name(name: str) -> str:
    if not re.fullmatch(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*", name):
        raise ValueError(f"'{name}' is not a label name; use letters, digits and underscores")
    return name


LabelName = Annotated[str, AfterValidator(_label_name)]


class QueryError(ValueError):
    def __init__(self, key: str, text: str) -> None:
        super().__init__(text)
        self.key = key


class LabelsSection(Section):
    """Which label holds each part of a subject's name, in place of the default labels."""

    job: LabelName | None = None
    namespace: LabelName | None = None
    pod: LabelName | None = None
    rank: LabelName | None = None
    node: LabelName | None = None
    uuid: LabelName | None = None
    index: LabelName | None = None
    device: LabelName | None = None
    port: LabelName | None = None


class QuerySettings(Section):
    signal: str
    """A built-in signal, or one declared under `signals`."""
    query: str = Field(min_length=1)
    """PromQL that gives an instant vector."""
    scope: Scope | None = None
    """Needed only where several scopes have a signal of this name."""
    labels: LabelsSection = LabelsSection()
    combine: Combine | None = None
    """How several series for one subject become one value. Default: the largest, or the slowest rank's."""
    timeout: Period | None = None
    """Default: the source's."""
    _signal: Signal | None = PrivateAttr(default=None)

    def bind(self, registry: Registry) -> Self:
        """Looks up the signal. Raises QueryError."""
        scopes = [self.scope] if self.scope else list(Scope)
        found = [signal for scope in scopes if (signal := registry.find(scope, self.signal))]
        if not found:
            names = [signal.name for scope in scopes for signal in registry.of(scope) if is_measured(signal)]
            other = next((scope for scope in Scope if registry.find(scope, self.signal)), None)
            if other:
                raise QueryError("scope", f"'{self.signal}' is a {other} signal, not a {self.scope} signal")
            near = did_you_mean(self.signal[:64], names)
            advice = f"{near} Declare" if near else "; declare"
            raise QueryError("signal", f"unknown signal '{self.signal[:64]}'{advice} a new one under 'signals'")
        found = [signal for signal in found if is_measured(signal)]
        if not found:
            raise QueryError("signal", f"healthguard works out '{self.signal}' itself, so no query can set it")
        if found[1:]:
            raise QueryError("signal", f"several scopes have a signal '{self.signal}'; say which with 'scope'")
        roles = _ROLES[found[0].scope]
        if unknown := [role for role in self.labels.model_dump(exclude_none=True) if role not in roles]:
            raise QueryError(
                "labels", f"a {found[0].scope} signal takes the labels {', '.join(roles)}, not '{unknown[0]}'"
            )
        self._signal = found[0]
        return self

    @property
    def bound(self) -> Signal:
        """The signal that the query sets. If `bind` was not called, it must be a built-in signal."""
        return self._signal or self.bind(Registry()).bound


class QueryResult:
    """The result of one query. It is given one series at a time, and makes samples or job reports."""

    def __init__(self, settings: QuerySettings, source: str, node_label: str | None) -> None:
        self._signal, self._combine, self._source = settings.bound, settings.combine, source
        chosen = ({"node": node_label} if node_label else {}) | settings.labels.model_dump(exclude_none=True)
        self._chosen = chosen.keys()
        self._names = _DEFAULT_LABELS | {role: (label,) for role, label in chosen.items()}
        self._samples: list[Sample] = []
        self._jobs: dict[tuple[str, str], list[tuple[str, float]]] = {}
        self._unnamed = self._out_of_range = 0

    def add(self, labels: Labels, value: float) -> None:
        if not math.isfinite(value):
            return
        if not self._signal.accepts(value):
            self._out_of_range += 1
        elif self._signal.scope is not Scope.JOB:
            sample = self._sample(labels, value)
            self._samples += [sample] if sample else []
            self._unnamed += sample is None
        elif job := self._job(labels):
            # Each series of a counter is kept apart, because one that has ended is still shown beside its successor.
            series = str(hash(frozenset(labels.items()))) if self._signal.unit is Unit.COUNTER else ""
            self._jobs.setdefault((job, series), []).append((self.rank(labels), value))
        else:
            self._unnamed += 1

    def subject(self, labels: Labels) -> Sample | str | None:
        """The subject of a series: a job's id, or a Sample that only names the subject."""
        return self._job(labels) if self._signal.scope is Scope.JOB else self._sample(labels, 0.0)

    def rank(self, labels: Labels) -> str:
        return self._label(labels, "rank")

    @property
    def error(self) -> str | None:
        """Why the series gave no value. An empty result is no error, because there may be no job running."""
        signal = self._signal
        if self._samples or self._jobs:
            return None
        if self._unnamed:
            return f"no series has labels that name a {signal.scope}; keep them in the query, or see `labels`"
        if self._out_of_range:
            return f"no value is within {signal.bounds[0]:g} to {signal.bounds[1]:g}, as the unit {signal.unit} needs"
        return None

    @property
    def samples(self) -> Samples:
        return Samples(self._signal, self._samples, self._combine or Combine.MAX, self._source)

    def job_reports(self) -> Iterable[JobReport]:
        name = self._signal.name
        for (job, series), values in self._jobs.items():
            by_rank: dict[str, list[float]] = {}
            for rank, value in values:
                if rank:
                    by_rank.setdefault(rank, []).append(value)
            combine = self._combine or usual_combine(self._signal, bool(by_rank))
            ranks = {name: {rank: combine.of(own) for rank, own in by_rank.items()}} if by_rank else {}
            yield JobReport(job, {name: combine.of(v for _, v in values)}, ranks, self._source + series, combine)

    def _label(self, labels: Labels, role: str) -> str:
        return next((one_line(labels[name], 512) for name in self._names[role] if labels.get(name)), "")

    def _job(self, labels: Labels) -> str:
        """The job's id. If the site has chosen a label, the default labels are not tried in its place."""
        namespace = self._label(labels, "namespace")
        job = self._label(labels, "job") if "job" in self._chosen or "pod" not in self._chosen else ""
        if job:
            return f"{namespace}/{job}" if namespace and "namespace" in self._chosen else job
        pod = self._label(labels, "pod") if "pod" in self._chosen or "job" not in self._chosen else ""
        return f"{namespace}/{pod}" if namespace and pod else ""

    def _sample(self, labels: Labels, value: float) -> Sample | None:
        names = self._names["node"]
        if "node" not in self._chosen and labels.get("pod"):
            # In a pod, the host name is often the pod's own.
            names = (*NODE_LABELS, *names)
        node = first_host(labels, names) or (None if "node" in self._chosen else target_of(labels))
        if self._signal.scope is Scope.GPU:
            uuid, text = self._label(labels, "uuid") or None, self._label(labels, "index")
            index = int(text) if text.isdecimal() and len(text) <= 5 else None
            return Sample(value, node, uuid, index) if uuid or (node and index is not None) else None
        if self._signal.scope is Scope.PORT:
            device, port = self._label(labels, "device"), self._label(labels, "port")
            return Sample(value, node, port=f"{device}/{port}") if node and device and port else None
        return Sample(value, node) if node else None
