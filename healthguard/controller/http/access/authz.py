"""How far a node's token reaches: to its own nodes, and to the jobs that run on them."""

from collections.abc import Collection

from healthguard.controller.http.access.tokens import Principal
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import Node
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.ingest.attribution import qualified
from healthguard.model.hosts import normal
from healthguard.model.report import Report


def may_report(holder: Principal, fleet: Fleet, name: str, node: Node | None, issuers: Collection[str]) -> bool:
    """`node` is the one that `name` leads to. `issuers` are the schedulers that have ServiceAccounts."""
    names = holder.nodes.matching(name) if holder.nodes else []
    if node is None:
        # A name in a token makes one node, however many domains it is sent with.
        return normal(name) in names or (not fleet.alike(name) and any(not fleet.alike(one) for one in names))
    if holder.from_kubernetes:
        # There, names are exact: `a` and `a.b` are two machines.
        listed = [listed for one, listed in node.record.schedulers.items() if one in issuers]
        if listed and holder.name not in listed:
            return False
    # A short name in a token fits several domains, so it must lead to the very node that the report does.
    return any(fleet.find(one) is node for one in names)


def drop_foreign_jobs(engine: RuleEngine, report: Report, node: Node | None, now: float) -> None:
    """Takes out of a report the jobs that a scheduler has on other nodes only. Their findings would reach those."""
    if not engine.attribution.knows_jobs:
        return
    named = {name for gpu in report.gpus or () for job in gpu.jobs or () for name in (job.id, job.pod) if name}
    named.update(report.job_signals)
    if not named or not (foreign := {name for name in named if _is_foreign(engine, name, node, now)}):
        return
    report.job_signals = {name: values for name, values in report.job_signals.items() if name not in foreign}
    for gpu in report.gpus or ():
        gpu.jobs = gpu.jobs and [job for job in gpu.jobs if job.id not in foreign and job.pod not in foreign]


def _is_foreign(engine: RuleEngine, name: str, node: Node | None, now: float) -> bool:
    places = engine.attribution.places
    if node and places(node, name):
        return False
    for spelling in {name, *(qualified(one, name) for one in (node.record.schedulers if node else ()))}:
        job = engine.job_signals.find(spelling, now)
        if job is None or (node and places(node, job.name)):
            continue
        if any(places(gpu.node, job.name) for gpu in job.gpus if gpu.vouched):
            return True
    return False
