"""A result as sentences and rows, shared by the terminal, the Markdown and the HTML. Nothing here is escaped."""

from collections.abc import Iterator

from healthguard.model.findings import Action, Finding, weight
from healthguard.model.hosts import fold
from healthguard.model.text import format_duration, plural, utc
from healthguard.tools.replay.result import FatalXid, ReplayResult, RuleScore

RULE_HEADINGS = (
    "rule",
    "does",
    "findings",
    "pages",
    "at night",
    "tickets",
    "nodes out",
    "GPU-hours out",
    "flaps",
    "at the limit",
    "Xids foreseen",
)
XID_HEADINGS = ("time", "node", "fatal Xid", "warned", "out", "by")
GROUP_HEADINGS = ("first opened (UTC)", "last cleared", "node", "job", "rule", "does", "findings", "first finding")
Row = tuple[str, ...]


def hours(count: float) -> str:
    return format_duration(count * 3600) if count else "0"


def extent(result: ReplayResult) -> str:
    what = plural(result.reports, "report")
    if result.samples:
        what = f"{format_duration(result.to - result.start)} of {plural(result.gpus, 'GPU')}"
    return f"Replayed {what} from {plural(result.nodes, 'node')}, {utc(result.start)} to {utc(result.to)} UTC."


def summary(result: ReplayResult) -> Iterator[str]:
    totals, limit, xids = result.totals, result.limit, result.fatal_xids
    yield (
        f"{plural(totals.pages, 'page')}, {plural(totals.tickets, 'ticket')}, {totals.gpu_hours_out:.1f} GPU-hours "
        f"out, at most {plural(totals.peak_nodes_out, 'node')} out at once."
    )
    yield from untested(result)
    if totals.pages:
        yield f"{plural(result.night_pages, 'page')} at night ({result.assumptions.night})."
    if limit.hours_at_limit or limit.nodes_kept_in:
        kept = f", and kept {plural(limit.nodes_kept_in, 'sick node')} in service" if limit.nodes_kept_in else ""
        paged = f"; {plural(limit.pages, 'page')} came from the limit itself" if limit.pages else ""
        during = format_duration(limit.hours_at_limit * 3600)
        yield f"The limit of {plural(limit.max_out, 'node')} out was reached for {during}{kept}{paged}."
    if xids:
        yield (
            f"{plural(len(xids), 'fatal Xid')}: another rule had warned of {count_warned(result)}, "
            f"and had the node out for {count_already_out(result)}."
        )
    for name, count in result.omitted.items():
        yield f"The list '{name}' is cut short: it lacks the last {count}."


def untested(result: ReplayResult) -> Iterator[str]:
    """What the totals leave out."""
    if blind := len(lacking(result, "none")):
        partly = len(lacking(result, "partial"))
        more = f"; {partly} more had only part of their data" if partly else ""
        yield f"{blind} of {plural(len(result.rules), 'rule')} had no data, so this says nothing about them{more}."
    elif partly := len(lacking(result, "partial")):
        yield f"{partly} of {plural(len(result.rules), 'rule')} had only part of their data."
    for score in result.rules:
        if score.set_apart and score.findings:
            yield (
                f"Not counted: {plural(score.findings, 'finding')} of {score.rule}. This history cannot tell lost "
                "telemetry from maintenance or a scale-down; the notes name the nodes."
            )


def count_warned(result: ReplayResult) -> int:
    return sum(xid.warned_before is not None for xid in result.fatal_xids)


def count_already_out(result: ReplayResult) -> int:
    return sum(xid.out_before is not None for xid in result.fatal_xids)


def does(one: RuleScore | Finding) -> str:
    action = [] if one.action is Action.NONE else [one.action]
    return ", ".join([one.severity, *action, *(["dry run"] if one.dry_run else [])])


def fired(result: ReplayResult) -> list[RuleScore]:
    """The rules that opened a finding. Those with the most pages and GPU-hours out come first."""
    scores = [score for score in result.rules if score.findings and not score.set_apart]
    return sorted(scores, key=lambda one: (-one.pages, -one.gpu_hours_out, -one.findings))


def rule_row(score: RuleScore) -> Row:
    counts = map(str, (score.findings, score.pages, score.night_pages, score.tickets, score.nodes_out))
    rest = f"{score.gpu_hours_out:.1f}", str(score.flaps), hours(score.hours_at_limit), str(score.fatal_xids_warned)
    return score.rule, does(score), *counts, *rest


def group_rows(result: ReplayResult) -> list[Row]:
    """The most important come first, so that a table which is cut short keeps them."""
    findings = {finding.id: finding for finding in result.findings}
    firsts = [(group, findings[group.findings[0]]) for group in result.groups]
    return [
        (
            utc(group.opened),
            utc(group.cleared) or "still open",
            fold(group.nodes),
            group.job or "",
            group.rule,
            does(first),
            str(len(group.findings)),
            first.summary,
        )
        for group, first in sorted(firsts, key=lambda pair: weight(pair[1]), reverse=True)
    ]


def quiet(result: ReplayResult) -> list[str]:
    return [score.rule for score in result.rules if not score.findings and score.data != "none"]


def lacking(result: ReplayResult, data: str) -> list[Row]:
    return [(score.rule, ", ".join(score.missing_signals)) for score in result.rules if score.data == data]


def lacking_lines(result: ReplayResult, data: str) -> list[str]:
    """One line for the rules that lack the same signals."""
    rules: dict[str, list[str]] = {}
    for rule, signals in lacking(result, data):
        rules.setdefault(signals, []).append(rule)
    return [f"{', '.join(names)} (lacks {signals})" for signals, names in rules.items()]


def xid_row(xid: FatalXid) -> Row:
    ahead = (
        "no" if lead is None else f"{format_duration(lead)} before" for lead in (xid.warned_before, xid.out_before)
    )
    rules = dict.fromkeys(one.rule + (" (dry run)" if one.dry_run else "") for one in xid.warnings)
    times = f" [{xid.count} events]" if xid.count > 1 else ""
    return utc(xid.time), xid.node, xid.summary + times, *ahead, ", ".join(rules)
