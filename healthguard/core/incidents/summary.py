"""An incident in one line."""

from healthguard.model.findings import Finding
from healthguard.model.hosts import fold
from healthguard.model.text import one_line, plural


def _placed(finding: Finding) -> str:
    """A job's finding has no one node, and its summary names the job."""
    return f"{finding.node} {finding.summary}" if finding.node else finding.summary


def limit_headline(cluster: str, lead: Finding, nodes: list[str]) -> str:
    left = f"{plural(len(nodes), 'faulty node')} in service ({one_line(fold(nodes), 120)})"
    first = f"First: {lead.rule} on {_placed(lead)}"
    return one_line(f"[{cluster}] The limit on nodes out is reached, which leaves {left}. {first}", 600)


def headline(
    cluster: str,
    findings: list[Finding],
    nodes: list[str],
    done: str,
    limited: bool,
    paused: bool,
    handed: bool,
    common: str,
) -> str:
    """`findings` has the gravest first; `done` is what became of its node; `common`, what they share."""
    lead = findings[0]
    notes = " The limit on nodes out is reached, so some stay in service." if limited else ""
    notes += " No work is left there, so the page is now a ticket." if handed else ""
    if len(nodes) == 1:
        more = f" (and {plural(len(findings) - 1, 'more finding')})" if len(findings) > 1 else ""
        return one_line(f"[{cluster}] {nodes[0]} {lead.summary}{more}. Node {done}.{notes}", 600)
    others = {finding.rule for finding in findings if finding.severity is lead.severity} - {lead.rule}
    what = f"{lead.rule} and {plural(len(others), 'other rule')}" if others else lead.rule
    where = f"{len(nodes)} nodes ({one_line(fold(nodes), 120)})"
    notes += " healthguard is paused, and takes no more nodes out." if paused else ""
    return one_line(f"[{cluster}] {what} on {where}.{notes}{common} First: {_placed(lead)}", 600)


def in_the_past(summary: str) -> str:
    """A headline without what was being done about its node, which is no longer true once it is resolved."""
    fault, found, _ = summary.rpartition(". Node ")
    return f"{fault}." if found else summary
