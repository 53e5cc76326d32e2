"""A replay as one HTML file that needs no network and runs no script. It is built as a tree, which escapes all text."""

from collections.abc import Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from healthguard.model.signals import Unit
from healthguard.tools.replay import changes, plots, tables
from healthguard.tools.replay.comparison import PolicyComparison
from healthguard.tools.replay.plots import add, number, percent
from healthguard.tools.replay.result import ReplayResult
from healthguard.tools.replay.tables import Row

MAX_ROWS = 500
OPEN_ROWS = 15


def page(result: ReplayResult, against: PolicyComparison | None = None) -> str:
    root = Element("html", lang="en")
    head = add(root, "head")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'")
    add(head, "title", "healthguard policy replay")
    add(head, "style").text = files(__package__).joinpath("page.css").read_text("utf-8")
    main = add(add(root, "body"), "main")
    _overview(main, result, against)
    if against:
        _change(_section(main, "change", "Against the old policy"), result, against)
    _nodes_out(_section(main, "out", "Nodes out"), result)
    _rules(_section(main, "rules", "Rules"), result)
    _thresholds(_section(main, "thresholds", "Thresholds on the fleet's own values"), result)
    for key, title, headings, rows in (
        ("xids", "Fatal Xids", tables.XID_HEADINGS, list(map(tables.xid_row, result.fatal_xids))),
        ("groups", "Findings by node and job", tables.GROUP_HEADINGS, tables.group_rows(result)),
        ("findings", "Findings", changes.FINDING_HEADINGS, list(map(changes.finding_row, result.findings))),
    ):
        _table(_section(main, key, title), headings, rows, fold=True)
    return "<!DOCTYPE html>\n" + tostring(root, "unicode", method="html") + "\n"


def _section(main: Element, key: str, title: str) -> Element:
    section = add(main, "section", id=key)
    add(section, "h2", title)
    return section


def _table(parent: Element, headings: Row, rows: Sequence[Row], fold: bool = False) -> None:
    if not rows:
        add(parent, "p", "None.", kind="quiet")
        return
    if fold and len(rows) > OPEN_ROWS:
        parent = add(parent, "details")
        add(parent, "summary", f"Show all {len(rows)}" if len(rows) <= MAX_ROWS else f"Show the first {MAX_ROWS}")
    table = add(add(parent, "div", kind="scroll"), "table")
    line = add(add(table, "thead"), "tr")
    for heading in headings:
        add(line, "th", heading, scope="col")
    body = add(table, "tbody")
    for row in rows[:MAX_ROWS]:
        line = add(body, "tr")
        for cell in row:
            add(line, "td", cell, **({"kind": "long"} if len(cell) > 32 else {}))
    if len(rows) > MAX_ROWS:
        add(parent, "p", f"... and {len(rows) - MAX_ROWS:,} more; --json lists them all.", kind="quiet")


def _legend(parent: Element, **entries: str) -> None:
    legend = add(parent, "p", kind="legend")
    for kind, text in entries.items():
        add(legend, "span", text, kind=kind)


def _overview(main: Element, result: ReplayResult, against: PolicyComparison | None) -> None:
    add(main, "h1", "What this policy would have done")
    add(main, "p", tables.extent(result), kind="quiet")
    totals, tiles = result.totals, add(main, "dl", kind="tiles")
    for label, figure in (
        ("Pages", f"{totals.pages:,}"),
        ("Pages at night", f"{result.night_pages:,}"),
        ("Tickets", f"{totals.tickets:,}"),
        ("GPU-hours out", f"{totals.gpu_hours_out:,.{1 if totals.gpu_hours_out < 1000 else 0}f}"),
        ("Peak out / limit", f"{totals.peak_nodes_out} / {result.limit.max_out}"),
        ("Fatal Xids foreseen", f"{tables.count_warned(result)} / {len(result.fatal_xids)}"),
    ):
        tile = add(tiles, "div")
        add(tile, "dt", label)
        add(tile, "dd", figure)
    notes = add(main, "ul", id="assumptions")
    unknown = changes.notes(result, against) if against else result.assumptions.unknown
    for line in (*list(tables.summary(result))[1:], result.assumptions.repairs, *unknown):
        add(notes, "li", line)


def _change(section: Element, result: ReplayResult, against: PolicyComparison) -> None:
    add(section, "p", changes.verdict(result, against))
    for part in changes.sections(result, against):
        if part.rows:
            add(section, "h3", part.title)
            _table(section, part.headings, part.rows, fold=True)


def _nodes_out(section: Element, result: ReplayResult) -> None:
    plots.nodes_out(add(section, "div", kind="scroll wide"), result)
    _legend(section, within="out of service", beyond="sick, and kept in by the limit", threshold="the limit")


def _rules(section: Element, result: ReplayResult) -> None:
    if fired := tables.fired(result):
        plots.findings_per_rule(add(section, "div", kind="scroll wide"), fired)
        _legend(section, page="findings that page", ticket="that open a ticket", info="that tell nobody")
        _table(section, tables.RULE_HEADINGS, list(map(tables.rule_row, fired)))
    if quiet := tables.quiet(result):
        add(section, "p", f"Never fired: {', '.join(quiet)}.")
    for data, title in (("none", "No data, so not tested"), ("partial", "Tested in part")):
        if rows := tables.lacking(result, data):
            add(section, "h3", title)
            _table(section, ("rule", "missing signals"), rows, fold=True)


def _thresholds(section: Element, result: ReplayResult) -> None:
    """The rules that fired come first, and those that had no data come last."""
    rank = {score.rule: (not score.findings, score.data == "none") for score in result.rules}
    thresholds = sorted(result.thresholds, key=lambda one: rank[one.rule])
    if not thresholds:
        add(section, "p", "The history has no value that a rule compares.", kind="quiet")
        return
    add(
        section,
        "p",
        "Each comparison by itself, over all that its rule covers, sampled up to half an hour apart. Heights are "
        "shares of the time, on a logarithmic scale. A rule fires only if its whole condition holds for long enough.",
        kind="quiet",
    )
    _legend(section, within="does not hold", beyond="holds", threshold="the threshold")
    cards = add(section, "div", kind="cards")
    for one in (one for one in thresholds if one.unit != Unit.FLAG):
        card = add(cards, "figure")
        caption = add(card, "figcaption")
        add(caption, "b", one.rule)
        add(caption, "code", f"{one.value} {one.operator} {one.threshold:.12g}")
        plots.distribution(card, one)
        add(card, "p", f"Holds for {percent(one.share_beyond)} of {one.samples:,} samples.")
        _table(card, tuple(one.percentiles), [tuple(number(value, one.unit) for value in one.percentiles.values())])
    flags = [one for one in thresholds if one.unit == Unit.FLAG]
    if flags:
        add(section, "h3", "Signals that are 0 or 1")
        rows: list[Row] = [
            (one.rule, f"{one.value} {one.operator} {one.threshold:g}", percent(one.share_beyond), f"{one.samples:,}")
            for one in flags
        ]
        _table(section, ("rule", "comparison", "holds for", "samples"), rows)
