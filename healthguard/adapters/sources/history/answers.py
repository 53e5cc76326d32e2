"""The answers to a site's own queries over a chunk, as values for the GPUs, ports, nodes and jobs that are known."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized

import numpy as np

from healthguard.adapters.sources.history.arrays import Floats, Indexes, added, fold, plausible
from healthguard.adapters.sources.history.chunks import Chunk
from healthguard.adapters.sources.history.gpu_columns import GpuColumns, Key, key_of
from healthguard.adapters.sources.queries import QueryResult, QuerySettings
from healthguard.model.hosts import normal, same_host, short
from healthguard.model.report import Report, Signals
from healthguard.model.samples import Combine, Sample, usual_combine
from healthguard.model.signals import Scope

SOURCE = "prometheus queries"


class _Names:
    """Finds a node by any spelling of its name."""

    def __init__(self, nodes: Iterable[str]) -> None:
        self._by_short: dict[str, set[str]] = {}
        for node in nodes:
            self._by_short.setdefault(short(normal(node)), set()).add(node)

    def find(self, name: str | None) -> str:
        name = normal(name or "")
        alike = [node for node in self._by_short.get(short(name), ()) if same_host(normal(node), name)]
        return alike[0] if len(alike) == 1 else next((node for node in alike if normal(node) == name), "")


class QueryColumns:
    def __init__(self, queries: Sequence[QuerySettings], chunk: Chunk, node_label: str | None) -> None:
        self._answers = list(zip(queries, chunk.answers, strict=True))
        self._grid, self._node_label = chunk.grid, node_label
        self._nodes: dict[str, int] = {}
        self._jobs: dict[str, int] = {}
        self._of_nodes = self._signals(Scope.NODE, lambda subject: _enter(self._nodes, subject), self._nodes)
        self._of_jobs = self._signals(Scope.JOB, lambda subject: _enter(self._jobs, subject), self._jobs)
        self._known: tuple[int, list[str]] = (-1, [])

    def of_gpus(self, signals: dict[str, Floats], gpus: GpuColumns) -> dict[str, Floats]:
        """The exporters' signals. Where they have no value, a query's value is used."""
        if not any(query.bound.scope is Scope.GPU for query, _ in self._answers):
            return signals
        names, by_uuid = _Names(gpus.nodes), {key[1]: place for key, place in gpus.gpus.items()}
        by_index = {
            (view.node, view.place.gpu.index): gpus.gpus[key_of(view.node, view.place.gpu)] for view in gpus.views
        }

        def place(subject: Sample | str) -> int | None:
            assert isinstance(subject, Sample)
            node = names.find(subject.node)
            if subject.uuid:
                return gpus.gpus.get(
                    (node, subject.uuid), by_uuid.get(subject.uuid, by_uuid.get(f"GPU-{subject.uuid}"))
                )
            return by_index.get((node, subject.index))

        return self._signals(Scope.GPU, place, gpus.keys, signals)

    def of_ports(self, signals: dict[str, Floats], ports: Mapping[Key, int]) -> dict[str, Floats]:
        names = _Names({node for node, _ in ports})

        def place(subject: Sample | str) -> int | None:
            assert isinstance(subject, Sample)
            return ports.get((names.find(subject.node), subject.port))

        return self._signals(Scope.PORT, place, ports, signals)

    def reports(
        self, step: int, time: float, nodes: Collection[str], node_by_job: Callable[[], Mapping[str, str]]
    ) -> Iterator[Report]:
        """One step's signals of nodes and jobs. A job's signals go in the report of one of its nodes."""
        if self._nodes and self._known[0] != len(nodes):
            self._known = len(nodes), list(map(_Names(nodes).find, self._nodes))
        for place, node in enumerate(self._known[1]):
            if node and (signals := _at(self._of_nodes, place, step)):
                yield Report(node, time=time, source=SOURCE, signals=signals)
        job_nodes = node_by_job() if self._jobs else {}
        for job in sorted(job_nodes.keys() & self._jobs.keys()):
            if signals := _at(self._of_jobs, self._jobs[job], step):
                yield Report(job_nodes[job], time=time, source=SOURCE, job_signals={job: signals})

    def _signals(
        self,
        scope: Scope,
        place: Callable[[Sample | str], int | None],
        places: Sized,
        given: Mapping[str, Floats] = {},
    ) -> dict[str, Floats]:
        placed = []
        for query, answer in self._answers:
            if query.bound.scope is scope:
                result = QueryResult(query, "", self._node_label)
                found = [(result.subject(one.labels), one) for one in answer]
                lines = [(at, one) for subject, one in found if subject and (at := place(subject)) is not None]
                ranked = any(result.rank(one.labels) for _, one in lines)
                usual = usual_combine(query.bound, ranked) if scope is Scope.JOB else Combine.MAX
                placed += [(query, query.combine or usual, lines)] if lines else []
        signals = dict(given)
        for query, combine, lines in placed:
            raw = np.array([one.line[self._grid.own] for _, one in lines])
            values = plausible(raw, raw, *query.bound.bounds)
            values[np.isinf(values)] = np.nan
            values = _combined(combine, values, np.array([at for at, _ in lines]), len(places))
            before = signals.get(query.signal, values)
            signals[query.signal] = np.where(before == before, before, values)
        return signals


def _enter(places: dict[str, int], subject: Sample | str) -> int:
    return places.setdefault(subject if isinstance(subject, str) else subject.node or "", len(places))


def _at(signals: Mapping[str, Floats], place: int, step: int) -> Signals:
    return {name: value for name, lines in signals.items() if (value := float(lines[place, step])) == value}


def _combined(combine: Combine, values: Floats, groups: Indexes, count: int) -> Floats:
    if combine in (Combine.MAX, Combine.MIN):
        return fold(np.fmax if combine is Combine.MAX else np.fmin, values, groups, count, np.nan)
    total = fold(added, values, groups, count, np.nan)
    return total if combine is Combine.SUM else total / fold(added, values * 0 + 1, groups, count, np.nan)
