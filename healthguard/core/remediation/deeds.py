"""Keeps what an eviction has really done to a node's work, and says that and the repairs in words."""

from collections.abc import Sequence

from msgspec.structs import replace

from healthguard.core.inputs import DrainAnswered
from healthguard.core.remediation.drains import NOT_CLOSED
from healthguard.core.remediation.store import RemediationStore
from healthguard.model.remediation import Attempt, EvictedWork, Remediation, Step
from healthguard.model.repairs import Purpose
from healthguard.model.text import one_line

MAX_NAMES = 500
NAMED = 3


def note_answer(store: RemediationStore, answer: DrainAnswered) -> None:
    """An answer counts even if its query has been withdrawn, because the scheduler has acted on it."""
    query, status = answer.query, answer.status
    if query.key not in store.in_progress:
        return
    before = store.records[query.key].evicted_work.get(query.scheduler)
    if before is None and not query.request.evict:
        return
    known = before or EvictedWork()
    if status.error:
        after = replace(known, error=one_line(status.error)) if query.request.evict else known
    else:
        work, to_end = _names(status.work), _names(status.to_end)
        ending, why = [name for name in known.ending if name in work], known.why
        refused = [name for name in known.refused if name in work]
        gone = known.gone or len(refused) < len(known.refused)
        if query.request.evict:
            ending = list(dict.fromkeys([*ending, *(_names(status.ending) if status.blocked else to_end)]))
            refused, why = [name for name in to_end if name not in ending], one_line(status.blocked or "")
        ended = list(dict.fromkeys([*known.ended, *(name for name in known.ending if name not in work)]))[:MAX_NAMES]
        spared = any(name not in ending and name not in refused for name in work)
        after = EvictedWork(ended, ending, refused, why if refused else "", spared, gone=gone)
    if after != before:
        store.edit(query.key).evicted_work[query.scheduler] = after


def _names(work: Sequence[str]) -> list[str]:
    return [one_line(name, 320) for name in work[:MAX_NAMES]]


def in_words(record: Remediation, waits_for: str, evicts: bool) -> str:
    """What has been done since the node went out. With `evicts`, a finding still asks for an eviction."""
    parts = _evicted(list(record.evicted_work.values()))
    if evicts and record.evicting_since is None:
        if record.step is Step.HELD:
            parts.append("no more work is ended while it is held" if parts else "no work is ended while it is held")
        elif record.step is Step.EMPTYING and not record.evictions and waits_for != NOT_CLOSED:
            parts.append(f"{'other' if parts else 'its'} work is NOT ended yet: the eviction waits for {waits_for}")
    # A step that was refused before is named only once it is accepted. Otherwise each try would change the message.
    attempts = record.attempts[:-1] if record.refusal and record.running_repair else record.attempts
    if repairs := [_repair(one) for one in attempts if one.purpose is Purpose.REPAIR]:
        parts.append(f"repairs by healthguard: {', '.join(repairs[-NAMED:])}")
    return "; ".join(parts)


def _evicted(results: list[EvictedWork]) -> list[str]:
    why = next((one.why for one in results if one.why), "")
    groups = (
        ("work that healthguard ended", [name for one in results for name in one.ended], ""),
        ("work that is being ended", [name for one in results for name in one.ending], ""),
        ("work that was NOT ended", [name for one in results for name in one.refused], why and f" ({why})"),
    )
    parts = [f"{title}: {_some(names)}{note}" for title, names, note in groups if names]
    if any(one.gone for one in results):
        parts.append("work that blocked the eviction has ended in another way")
    if error := next((one.error for one in results if one.error), ""):
        parts.append(f"it is not known what work is left, as the eviction waits for {error}")
    elif results and not parts:
        parts.append("there was no work to end")
    return parts + (["other work was left running"] if any(one.spared for one in results) else [])


def _some(names: list[str]) -> str:
    more = f" and {len(names) - NAMED} more" if len(names) > NAMED else ""
    return ", ".join(one_line(name, 80) for name in names[:NAMED]) + more


def _repair(attempt: Attempt) -> str:
    return f"{attempt.name} ({'ordered' if attempt.ok is None else 'done' if attempt.ok else 'failed'})"
