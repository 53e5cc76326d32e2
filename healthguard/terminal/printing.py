"""Results as text for people. Whatever came from a node or a user is cleaned of control characters first."""

import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Sequence

import typer

from healthguard.model.durations import format_duration
from healthguard.model.findings import Action, Finding, Severity, State
from healthguard.model.hosts import fold
from healthguard.model.remediation import Step
from healthguard.model.status import ControllerStatus, FleetStatus, NodeStatus, NotifierStatus
from healthguard.model.text import one_line, plural, utc

_COLOURS = {
    **dict.fromkeys(("unhealthy", "page", "out"), "red"),
    **dict.fromkeys(("degraded", "ticket"), "yellow"),
    **dict.fromkeys(("healthy", "back", "resolved"), "green"),
    "simulated": "cyan",
}


def coloured(word: str, width: int = 0) -> str:
    return typer.style(word.upper().ljust(width), fg=_COLOURS.get(word), bold=word in _COLOURS)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Rows wrap to a terminal's width, and stay on one line each in a pipe."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading.upper(), overflow="fold")
    for row in rows:
        table.add_row(*(Text(one_line(str(cell)), _COLOURS.get(str(cell), "")) for cell in row))
    console = Console(width=shutil.get_terminal_size().columns if sys.stdout.isatty() else 2000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _finding(finding: Finding) -> str:
    terms: list[str] = [finding.severity, *([finding.action] if finding.action is not Action.NONE else [])]
    terms += ["dry run"] if finding.dry_run else []
    times = f" [{finding.count} events]" if finding.count > 1 else ""
    return one_line(f"{finding.rule} ({', '.join(terms)}): {finding.summary}{times}")


def print_verdicts(nodes: Sequence[NodeStatus]) -> None:
    for node in nodes:
        read = [plural(len(node.gpus), "GPU")] if node.gpus else []
        read += [plural(len(node.events), "kernel event")] if node.events or not node.gpus else []
        earlier = sum(event.boot_id not in (None, node.boot_id) for event in node.events)
        read += [f"{earlier} of them from before the last boot"] if earlier else []
        read += ["no readings"] if node.state is State.UNKNOWN else []
        typer.echo(f"{one_line(node.node)}: {coloured(node.state)} ({', '.join(read)})")
        for finding in node.findings:
            print(f"  {_finding(finding)}")
        for finding in node.pending:
            print(f"  pending, if this lasts: {_finding(finding)}")
        serious = [finding for finding in node.findings + node.pending if finding.severity is not Severity.INFO]
        for rule, runbook in {finding.rule: finding.runbook for finding in serious if finding.runbook}.items():
            print(f"  What to do about {rule}: {one_line(runbook, 2000)}")


def _notifier_trouble(notifier: NotifierStatus) -> str:
    """The heartbeat has no queue, and neither have Alertmanager's repeats."""
    waiting = [f"has {plural(notifier.pending, 'message')} waiting"] if notifier.pending else []
    refused = [f"has refused {plural(notifier.refused, 'message')} for good"] if notifier.refused else []
    return f"{notifier.name} {' and '.join(waiting + refused) or 'is failing'}"


def _troubles(controller: ControllerStatus) -> Iterable[str]:
    if controller.store_error:
        yield f"the store fails, so nothing is acted on: {controller.store_error}"
    for line in (controller.policy_error or "").splitlines():
        yield f"the policy files are bad, so the last good policy runs: {line}"
    if controller.over_limit:
        yield f"the limit is reached: it keeps {plural(controller.over_limit, 'sick node')} in service"
    if controller.unrouted:
        yield f"nobody was paged for {fold(controller.unrouted)}: no route covers that just now"
    for scheduler in controller.schedulers:
        if scheduler.error:
            yield f"{scheduler.name} cannot be read: {scheduler.error}"
        elif scheduler.jobs_error:
            yield f"the jobs of {scheduler.name} cannot be read: {scheduler.jobs_error}"
        if scheduler.write_error:
            yield f"{scheduler.name} has {plural(scheduler.pending, 'write')} waiting: {scheduler.write_error}"
    for notifier in controller.notifiers:
        if notifier.error:
            yield f"{_notifier_trouble(notifier)}: {notifier.error}"
    for target, cause in list(controller.target_errors.items())[:1]:
        yield f"{plural(controller.failing_targets, 'source')} not answering, such as {target}: {cause}"


def _spells(status: FleetStatus) -> Iterable[str]:
    if pause := status.controller.pause:
        yield f"PAUSED since {utc(pause.since)} UTC, so nothing is taken out, evicted or repaired; {pause.by}"
    alike: dict[tuple[str, str], list[str]] = {}
    for node in status.nodes:
        for title, spell in (("Silenced", node.silence), ("In maintenance", node.maintenance)):
            if spell:
                until = f" until {utc(spell.until)} UTC" if spell.until else ""
                alike.setdefault((title + until, spell.by), []).append(node.node)
    for (title, by), names in alike.items():
        yield f"{title}: {one_line(fold(names), 1000)}, {by}"


def _print_life_cycles(status: FleetStatus) -> None:
    """Nodes that are out come before those on probation, and the longest wait first."""
    under_way = [(node.node, node.lifecycle) for node in status.nodes if node.lifecycle]
    rows = []
    for name, progress in sorted(under_way, key=lambda one: (one[1].step is Step.BACK, one[1].since)):
        age = max(0, round(status.controller.time - progress.since))
        since = f"{format_duration(age if age < 3600 else age - age % 60)} ago"
        relapses = f" [{plural(progress.relapses, 'relapse')}]" if progress.relapses else ""
        rows.append((name, progress.step, since, one_line(progress.waits_for, 400) + relapses))
    if rows:
        print()
        print_table(("node", "step", "since", "waits for"), rows)


def print_status(status: FleetStatus, everything: bool) -> None:
    controller = status.controller
    states = Counter(node.state for node in status.nodes)
    counts = ", ".join(f"{states[state]} {state}" for state in State if states[state]) or "none yet"
    out = "out" if controller.mode == "enforce" and controller.schedulers else "would be out"
    print(f"Cluster {one_line(controller.cluster)}, mode {one_line(controller.mode)}. Nodes: {counts}.")
    print(f"{controller.out} {out}, of at most {controller.max_out}.")
    for line in _spells(status):
        print(one_line(line, 2000))
    for trouble in _troubles(controller):
        typer.echo(f"{typer.style('WARNING', fg='red', bold=True)}: {one_line(trouble)}")
    rows: list[Sequence[object]] = []
    for node in status.nodes:
        for place, finding in enumerate(node.findings):
            action = "over limit" if node.over_limit else node.action
            note = " [repaired, soaking]" if finding.repaired else " [released]" if finding.rests_until else ""
            age = format_duration(max(0, round(controller.time - finding.opened)))
            rows.append((*(("", "", "") if place else (node.node, node.state, action)), age, _finding(finding) + note))
        if everything and not node.findings:
            rows.append((node.node, node.state, node.action, "", ""))
    if rows:
        print()
        print_table(("node", "state", "action", "for", "finding"), rows)
    _print_life_cycles(status)
    groups = {
        "Healthy": [node.node for node in status.nodes if node.state is State.HEALTHY],
        "No fresh data": [node.node for node in status.nodes if node.state is State.UNKNOWN],
        "Reporting, but matching no managed node": [
            node.node for node in status.nodes if controller.schedulers and not node.managed
        ],
    }
    lines = [f"{title}: {one_line(fold(names), 1000)}" for title, names in groups.items() if names]
    if lines:
        print("", *lines, sep="\n")
