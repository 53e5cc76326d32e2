"""Writes the one-line summary of an incident, which is the title of its page or ticket."""

from healthguard.model.findings import Finding
from healthguard.model.hosts import fold
from healthguard.model.text import one_line, plural


def firing_summary(
    cluster: str,
    findings: list[Finding],
    nodes: list[str],
    *,
    action: str,
    causes: str,
    over_limit: bool,
    paused: bool,
    handed_over: bool,
) -> str:
    """`findings` has the most important first. `action` says what was done about that finding's node."""
    first = findings[0]
    notes = " The limit on nodes out is reached, so some stay in service." if over_limit else ""
    notes += " No work is left there, so the page is now a ticket." if handed_over else ""
    if len(nodes) == 1:
        more = f" (and {plural(len(findings) - 1, 'more finding')})" if len(findings) > 1 else ""
        return one_line(f"[{cluster}] {nodes[0]} {first.summary}{more}. Node {action}.{notes}", 600)
    others = {finding.rule for finding in findings if finding.severity is first.severity} - {first.rule}
    what = f"{first.rule} and {plural(len(others), 'other rule')}" if others else first.rule
    where = f"{len(nodes)} nodes ({one_line(fold(nodes), 120)})"
    notes += " healthguard is paused, and takes no more nodes out." if paused else ""
    return one_line(f"[{cluster}] {what} on {where}.{notes}{causes} First: {_with_node(first)}", 600)


def limit_summary(cluster: str, first: Finding, nodes: list[str]) -> str:
    left = f"{plural(len(nodes), 'faulty node')} in service ({one_line(fold(nodes), 120)})"
    example = f"First: {first.rule} on {_with_node(first)}"
    return one_line(f"[{cluster}] The limit on nodes out is reached, which leaves {left}. {example}", 600)


def resolved_summary(summary: str) -> str:
    """Removes what a firing summary says was done about the node, because that is no longer true."""
    fault, found, _ = summary.rpartition(". Node ")
    return f"{fault}." if found else summary


def _with_node(finding: Finding) -> str:
    """A job's finding has no single node. Its summary already names the job."""
    return f"{finding.node} {finding.summary}" if finding.node else finding.summary
