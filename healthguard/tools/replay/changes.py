"""A comparison as sections of rows, for the Markdown and the HTML report."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from healthguard.model.findings import Finding, weight
from healthguard.model.hosts import fold
from healthguard.model.text import format_duration, format_tenths, plural, utc
from healthguard.tools.replay.comparison import FatalXidChange, FindingPair, PolicyComparison, RuleChange
from healthguard.tools.replay.result import FatalXid, ReplayResult, RuleScore
from healthguard.tools.replay.tables import Row, count_already_out, count_warned, does

_FIGURES: dict[str, Callable[[RuleScore], float]] = {
    "findings": lambda score: score.findings,
    "pages": lambda score: score.pages,
    "at night": lambda score: score.night_pages,
    "tickets": lambda score: score.tickets,
    "nodes out": lambda score: score.nodes_out,
    "GPU-hours out": lambda score: score.gpu_hours_out,
    "flaps": lambda score: score.flaps,
}
FINDING_HEADINGS = ("opened (UTC)", "lasted", "node", "rule", "does", "finding")


class ComparisonSection(NamedTuple):
    title: str
    headings: Row
    rows: list[Row]
    untrusted: frozenset[int] = frozenset()
    """The columns that hold text from nodes or users."""
    detail: bool = False


def _delta(old: float, new: float) -> str:
    return format_tenths(new - old, "+,") if round(new - old, 1) else ""


def verdict(result: ReplayResult, against: PolicyComparison) -> str:
    if not (against.added or against.removed or against.changed) and against.totals == result.totals:
        return "The change makes no difference over this history."
    return (
        f"The change adds {plural(len(against.added), 'finding')}, removes {len(against.removed)} "
        f"and alters {len(against.changed)}."
    )


def notes(result: ReplayResult, against: PolicyComparison) -> Iterator[str]:
    untested = [one.rule for one in against.rules if one.new and one.new.data == "none"]
    if untested:
        yield f"This history has no data for these new or changed rules, so it says nothing of: {', '.join(untested)}."
    if not against.complete:
        yield "There were too many findings to keep: the totals are whole, but only the first findings are compared."
    yield from result.assumptions.unknown
    yield from (f"Under the old policy: {line}" for line in against.unknown)


def sections(result: ReplayResult, against: PolicyComparison) -> Iterator[ComparisonSection]:
    old, new = against.totals, result.totals
    figures = [
        ("Findings", against.findings, sum(score.findings for score in result.rules)),
        ("Pages", old.pages, new.pages),
        ("Pages at night", against.night_pages, result.night_pages),
        ("Tickets", old.tickets, new.tickets),
        ("GPU-hours out", old.gpu_hours_out, new.gpu_hours_out),
        ("Most nodes out at once", old.peak_nodes_out, new.peak_nodes_out),
        ("Hours at the limit", against.hours_at_limit, result.limit.hours_at_limit),
        ("Fatal Xids with a warning", against.fatal_xids_warned, count_warned(result)),
        ("Fatal Xids on a node already out", against.fatal_xids_out, count_already_out(result)),
    ]
    totals: list[Row] = [
        (name, format_tenths(was, ","), format_tenths(now, ","), _delta(was, now)) for name, was, now in figures
    ]
    yield ComparisonSection("Totals", ("", "old", "new", "change"), totals)
    yield ComparisonSection("Rules", ("rule", "change", *_FIGURES), list(map(_rule_row, against.rules)), frozenset({0}))
    nodes = (("Newly out", against.nodes_added), ("No longer out", against.nodes_removed))
    listed: list[Row] = [(title, str(len(names)), fold(names)) for title, names in nodes if names]
    yield ComparisonSection("Nodes", ("", "count", "nodes"), listed, frozenset({2}))
    xids = list(map(_xid_row, against.fatal_xids))
    yield ComparisonSection("Fatal Xids", ("time (UTC)", "node", "fatal Xid", "old", "new"), xids, frozenset({1, 2}))
    for title, findings in (("Findings added", against.added), ("Findings removed", against.removed)):
        rows = list(map(finding_row, sorted(findings, key=weight, reverse=True)))
        yield ComparisonSection(title, FINDING_HEADINGS, rows, frozenset({2, 3, 5}), detail=True)
    altered = list(map(_pair_row, against.changed))
    yield ComparisonSection(
        "Findings altered", ("opened (UTC)", "node", "rule", "how"), altered, frozenset({1, 2}), detail=True
    )


def _rule_row(change: RuleChange) -> Row:
    cells = []
    for figure in _FIGURES.values():
        old, new = (format_tenths(figure(score) if score else 0, ",") for score in (change.old, change.new))
        cells.append(new if old == new else f"{old} → {new}")
    how = f"{change.change}: {', '.join(change.keys)}" if change.keys else change.change
    if change.new and change.new.data == "none":
        how += " (no data)"
    elif change.new and change.new.set_apart:
        how += " (not in the totals)"
    return change.rule, how, *cells


def _lead_times(xid: FatalXid | None) -> str:
    if xid is None:
        return "not listed"
    leads = (("warned", xid.warned_before), ("out", xid.out_before))
    return ", ".join(f"{what} {format_duration(lead)} before" for what, lead in leads if lead is not None) or "unwarned"


def _xid_row(change: FatalXidChange) -> Row:
    xid = change.new or change.old
    assert xid
    return utc(xid.time), xid.node, xid.summary, _lead_times(change.old), _lead_times(change.new)


def _lasted(finding: Finding) -> str:
    return "to the end" if finding.cleared is None else format_duration(finding.cleared - finding.opened)


def finding_row(finding: Finding) -> Row:
    where = finding.node or fold(finding.nodes)
    return utc(finding.opened), _lasted(finding), where, finding.rule, does(finding), finding.summary


def _pair_row(pair: FindingPair) -> Row:
    old, new = pair.old, pair.new
    how = [f"{does(old)} → {does(new)}"] if does(old) != does(new) else []
    if shift := new.opened - old.opened:
        how.append(f"opens {format_duration(abs(shift))} {'later' if shift > 0 else 'earlier'}")
    if old.cleared != new.cleared:
        how.append(f"lasts {_lasted(old)} → {_lasted(new)}")
    return utc(new.opened), new.node or fold(new.nodes), new.rule, "; ".join(how)
