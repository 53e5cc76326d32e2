"""What the schedulers are asked about each node's work, and what they last answered.

An answer counts only for the question that it was given to, and only while it is fresh. None of it is stored, so after
a restart no node is empty until a scheduler says so again.

The life cycle asks, and hand-over watches. Each keeps and withdraws its own questions. A scheduler takes one question
for a node, so the life cycle's, which may be ending work, goes first.
"""

from collections import ChainMap
from collections.abc import Collection, Mapping
from itertools import count

from msgspec.structs import replace

from healthguard.core.decision import DrainQuery
from healthguard.core.fleet.subjects import Node
from healthguard.core.planner.planner import Planner
from healthguard.model.drains import DrainRequest, DrainStatus, SickGpu
from healthguard.model.findings import Action
from healthguard.model.scheduling import Owner

FRESH = 30.0
CLOSING = "its schedulers to show it out"


Questions = dict[str, dict[str, DrainQuery]]
"""By node and scheduler."""


class DrainTracker:
    def __init__(self, planner: Planner, inner: Collection[str], stale_schedulers: Collection[str]) -> None:
        """`inner` are the schedulers that can run inside another's pods, whose jobs therefore end first.

        `doubted` are those that cannot be read just now.
        """
        self._planner, self._inner, self._stale_schedulers = planner, inner, stale_schedulers
        self.now = 0.0
        """The time of the latest decision."""
        self._serials = count()
        self._asked: Questions = {}
        self._watched: Questions = {}
        self.questions: Mapping[str, dict[str, DrainQuery]] = ChainMap(self._asked, self._watched)
        """Those to put to the schedulers."""
        self._answers: dict[DrainQuery, tuple[float, DrainStatus]] = {}

    def closed(self, node: Node) -> bool:
        """Whether every scheduler shows that no new work can land. Until then, empty means nothing."""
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

    def shown_empty(self, node: Node) -> bool:
        """Whether the life cycle's open questions have found the node empty since it was closed."""
        questions = [self._asked.get(node.key, {}).get(scheduler) for scheduler in node.record.schedulers]
        return all(one and one.closed and self._answer_to(one, self.now).empty for one in questions)

    def _answer_to(self, question: DrainQuery, now: float) -> DrainStatus:
        """A stale answer still names the work for people, but proves nothing."""
        time, answer = self._answers.get(question, (None, DrainStatus()))
        if time is not None and now - time < FRESH:
            return answer
        return replace(answer, error=answer.error or f"{question.scheduler} to say what runs there")

    def ask(self, node: Node, now: float, evict: bool = False, only: tuple[SickGpu, ...] = ()) -> DrainStatus:
        """Keeps the question open, and gives all that the schedulers have answered so far."""
        return self._put(self._asked, node, now, evict, only)

    def watch(self, node: Node, now: float) -> DrainStatus:
        """Like `ask`, but ends no work, and leaves the life cycle's question as it is."""
        if node.key not in self._asked:
            return self._put(self._watched, node, now)
        self.unwatch(node.key)
        questions = [self._asked[node.key].get(scheduler) for scheduler in node.record.schedulers]
        unknown = DrainStatus(error=CLOSING)
        return _combined([self._answer_to(one, now) if one and one.closed else unknown for one in questions])

    def _put(
        self, kept: Questions, node: Node, now: float, evict: bool = False, only: tuple[SickGpu, ...] = ()
    ) -> DrainStatus:
        before, questions, closed = kept.get(node.key, {}), {}, self.closed(node)
        answers: list[DrainStatus] = []
        for scheduler, name in sorted(node.record.schedulers.items(), key=lambda pair: pair[0] not in self._inner):
            # The outer scheduler's pod carries all of the inner one's jobs.
            may_end = evict and (scheduler in self._inner or all(answer.empty for answer in answers))
            request = DrainRequest(node=name, evict=may_end, only=only if may_end else ())
            question = before.get(scheduler)
            if not question or (question.request, question.closed) != (request, closed):
                question = DrainQuery(scheduler, node.key, request, closed, next(self._serials))
            questions[scheduler] = question
            answer = self._answer_to(question, now)
            answers.append(answer if may_end else replace(answer, to_end=() if only else answer.work))
        self._replace(kept, node.key, questions)
        return _combined(answers)

    def drop(self, key: str) -> None:
        self._replace(self._asked, key, {})

    def unwatch(self, key: str) -> None:
        self._replace(self._watched, key, {})

    def _replace(self, kept: Questions, key: str, questions: dict[str, DrainQuery]) -> None:
        for question in set(kept.pop(key, {}).values()) - set(questions.values()):
            self._answers.pop(question, None)
        if questions:
            kept[key] = questions

    def is_open(self, question: DrainQuery) -> bool:
        return self.questions.get(question.key, {}).get(question.scheduler) == question

    def answer(self, question: DrainQuery, occupancy: DrainStatus, now: float) -> None:
        if self.is_open(question):
            self._answers[question] = (now, occupancy)


def _combined(answers: list[DrainStatus]) -> DrainStatus:
    return DrainStatus(
        work=tuple(name for answer in answers for name in answer.work),
        to_end=tuple(name for answer in answers for name in answer.to_end),
        blocked=next((answer.blocked for answer in answers if answer.blocked), None),
        error=next((answer.error for answer in answers if answer.error), None if answers else "a scheduler"),
    )


def in_words(occupancy: DrainStatus, names: tuple[str, ...]) -> str:
    """What an emptying waits for."""
    if occupancy.error and not names:
        return occupancy.error
    shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return f"{shown} to end" + (f"; {occupancy.blocked}" if occupancy.blocked else "")
