"""Keeps the open drain queries, which ask a scheduler what runs on a node, and the latest answers to them.

An answer counts only for the query that it was given to, and only while it is fresh. Nothing here is stored, so after a
restart no node is empty until its schedulers say so again.

There are two kinds of caller. Remediation calls `ask`, and may have the work evicted. The hand-over of pages calls
`watch`, and only wants to know. A scheduler gets one query for each node, so `ask` has priority.
"""

from collections.abc import Collection

from msgspec.structs import replace

from healthguard.core.decision import DrainQuery
from healthguard.core.fleet.subjects import Node
from healthguard.core.planner.planner import Planner
from healthguard.core.undo import Undoable, UndoDict, UndoLog
from healthguard.model.drains import DrainRequest, DrainStatus, SickGpu
from healthguard.model.findings import Action
from healthguard.model.scheduling import Owner

FRESH_FOR = 30.0
NOT_CLOSED = "its schedulers to show it out"

_Queries = UndoDict[str, dict[str, DrainQuery]]
"""By node key, then by scheduler. An inner dict is replaced, never changed."""


class DrainTracker(Undoable):
    """Owns the drain queries. A query stays open, and is in every decision, until its caller stops asking."""

    def __init__(self, planner: Planner, stale_schedulers: Collection[str], undo: UndoLog) -> None:
        super().__init__(undo)
        self._planner, self._stale_schedulers = planner, stale_schedulers
        self._inner = planner.options.schedulers_that(lambda can: can.runs_inside_others)
        """The schedulers that can run inside the pods of another, as Slurm does on Kubernetes."""
        self._serial = 0
        self._asked, self._watched = _Queries(undo), _Queries(undo)
        self._answers = UndoDict[DrainQuery, tuple[float, DrainStatus]](undo)

    def is_closed(self, node: Node) -> bool:
        """Whether every scheduler shows the node closed to new work. Until then, an empty node may fill again."""
        views, plan = self._planner.views.get(node.key, {}), self._planner.plans.get(node.key)
        if not views or not plan or not plan.action.out:
            return False
        needed = min(plan.action.rank, Action.CORDON.rank)
        return all(
            name in views
            and name not in self._stale_schedulers
            and (views[name].action.rank >= needed or views[name].stopped_by is Owner.OTHERS)
            for name in node.record.schedulers
        )

    def is_empty(self, node: Node, now: float) -> bool:
        """Whether fresh answers to `ask`, from after the node was closed, all show it empty."""
        return all(one.empty for one in self._answers_since_closed(node, now))

    def ask(self, node: Node, now: float, evict: bool = False, only: tuple[SickGpu, ...] = ()) -> DrainStatus:
        """Opens the node's queries or keeps them open. Returns what the schedulers have answered so far."""
        return self._open(self._asked, node, now, evict, only)

    def watch(self, node: Node, now: float) -> DrainStatus:
        """Like `ask`, but it evicts nothing. If `ask` has queries open for the node, it uses their answers."""
        if node.key not in self._asked:
            return self._open(self._watched, node, now)
        self.stop_watching(node.key)
        return _combined(self._answers_since_closed(node, now))

    def stop_asking(self, key: str) -> None:
        if key in self._asked:
            self._replace(self._asked, key, {})

    def stop_watching(self, key: str) -> None:
        self._replace(self._watched, key, {})

    def open_queries(self) -> list[DrainQuery]:
        return [query for of_node in {**self._watched, **self._asked}.values() for query in of_node.values()]

    def is_open(self, query: DrainQuery) -> bool:
        of_node = self._asked.get(query.key) or self._watched.get(query.key, {})
        return of_node.get(query.scheduler) == query

    def take_answer(self, query: DrainQuery, status: DrainStatus, asked: float) -> None:
        if self.is_open(query):
            self._answers[query] = (asked, status)

    def _open(
        self, table: _Queries, node: Node, now: float, evict: bool = False, only: tuple[SickGpu, ...] = ()
    ) -> DrainStatus:
        before, queries, closed = table.get(node.key, {}), {}, self.is_closed(node)
        answers: list[DrainStatus] = []
        for scheduler, name in sorted(node.record.schedulers.items(), key=lambda pair: pair[0] not in self._inner):
            # Evicting the outer scheduler's pod would kill all of the inner one's jobs, so those are ended first.
            may_evict = evict and (scheduler in self._inner or all(answer.empty for answer in answers))
            request = DrainRequest(node=name, evict=may_evict, only=only if may_evict else ())
            query = before.get(scheduler)
            if not query or (query.request, query.closed) != (request, closed):
                query = DrainQuery(scheduler, node.key, request, closed, self._serial)
                self._serial += 1
            queries[scheduler] = query
            answer = self._answer_to(query, now)
            answers.append(answer if may_evict else replace(answer, to_end=() if only else answer.work))
        if queries != before:
            self._replace(table, node.key, queries)
        return _combined(answers)

    def _replace(self, table: _Queries, key: str, queries: dict[str, DrainQuery]) -> None:
        for query in set(table.pop(key, {}).values()) - set(queries.values()):
            self._answers.pop(query, None)
        if queries:
            table[key] = queries

    def _answer_to(self, query: DrainQuery, now: float) -> DrainStatus:
        """A missing or stale answer gets an error, so it is never empty. Its list of work is kept for people."""
        time, answer = self._answers.get(query, (None, DrainStatus()))
        if time is not None and now - time < FRESH_FOR:
            return answer
        return replace(answer, error=answer.error or f"{query.scheduler} to say what runs there")

    def _answers_since_closed(self, node: Node, now: float) -> list[DrainStatus]:
        queries = map(self._asked.get(node.key, {}).get, node.record.schedulers)
        return [self._answer_to(one, now) if one and one.closed else DrainStatus(error=NOT_CLOSED) for one in queries]


def _combined(answers: list[DrainStatus]) -> DrainStatus:
    return DrainStatus(
        work=tuple(name for answer in answers for name in answer.work),
        to_end=tuple(name for answer in answers for name in answer.to_end),
        blocked=next((answer.blocked for answer in answers if answer.blocked), None),
        error=next((answer.error for answer in answers if answer.error), None if answers else "a scheduler"),
    )


def describe_work(status: DrainStatus, names: tuple[str, ...]) -> str:
    """What a node with these jobs or pods waits for, in words."""
    if status.error and not names:
        return status.error
    shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return f"{shown} to end" + (f"; {status.blocked}" if status.blocked else "")
