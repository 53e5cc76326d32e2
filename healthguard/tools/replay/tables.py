"""A result as sentences and rows, shared by the terminal, the Markdown and the HTML. Nothing here is escaped."""

from collections.abc import Iterator

from healthguard.model.findings import Action, Finding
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


def count_warned(result: ReplayResult) -> int:
    return sum(xid.warned_before is not None for xid in result.fatal_xids)


def count_already_out(result: ReplayResult) -> int:
    return sum(xid.out_before is not None for xid in result.fatal_xids)


def does(one: RuleScore | Finding) -> str:
    action = [] if one.action is Action.NONE else [one.action]
    return ", ".join([one.severity, *action, *(["dry run"] if one.dry_run else [])])


def fired(result: ReplayResult) -> list[RuleScore]:
    """The rules that opened a finding. Those with the most pages and GPU-hours out come first."""
    scores = [score for score in result.rules if score.findings]
    return sorted(scores, key=lambda one: (-one.pages, -one.gpu_hours_out, -one.findings))


def rule_row(score: RuleScore) -> Row:
    counts = map(str, (score.findings, score.pages, score.night_pages, score.tickets, score.nodes_out))
    rest = f"{score.gpu_hours_out:.1f}", str(score.flaps), hours(score.hours_at_limit), str(score.fatal_xids_warned)
    return score.rule, does(score), *counts, *rest


def quiet(result: ReplayResult) -> list[str]:
    return [score.rule for score in result.rules if not score.findings and score.data != "none"]


def lacking(result: ReplayResult, data: str) -> list[Row]:
    return [(score.rule, ", ".join(score.missing_signals)) for score in result.rules if score.data == data]


def xid_row(xid: FatalXid) -> Row:
    ahead = (
        "no" if lead is None else f"{format_duration(lead)} before" for lead in (xid.warned_before, xid.out_before)
    )
    rules = dict.fromkeys(one.rule + (" (dry run)" if one.dry_run else "") for one in xid.warnings)
    times = f" [{xid.count} events]" if xid.count > 1 else ""
    return utc(xid.time), xid.node, xid.summary + times, *ahead, ", ".join(rules)
