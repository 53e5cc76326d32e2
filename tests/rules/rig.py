"""An engine on a virtual clock, and short ways to write reports."""

from functools import cache

import msgspec

from healthguard.config.policies import load_policy
from healthguard.core.changes import ChangeSet
from healthguard.core.fleet.records import NodeRecord
from healthguard.core.remediation.soak import Soak
from healthguard.core.rules import restore
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.findings import Finding, strongest
from healthguard.model.records import Snapshot
from healthguard.model.report import Event, Gpu, Port, Report
from healthguard.model.timing import TimingOptions
from healthguard.policy.compiler import parse_policy

START = 1_800_000_000.0


@cache
def builtin():
    return load_policy([])


def policy(*rules, registry=None):
    """Each rule is the inside of a YAML flow mapping. They are named r0, r1 and so on."""
    lines = [f"  - {{name: r{number}, severity: ticket, {rule}}}" for number, rule in enumerate(rules)]
    return parse_policy("\n".join(["rules:", *lines]), registry=registry)


def pci(number):
    return f"0000:{number + 16:02x}:00"


def gpu(number=0, *, jobs=None, model="NVIDIA H100", last_xid=None, xid_counts=None, **signals):
    signals = signals or {"temperature": 50}
    return Gpu(
        f"GPU-{number}", number, pci(number), model, None, signals, jobs, last_xid=last_xid, xid_counts=xid_counts
    )


def port(number=0, *, model="MT4129", link_layer="infiniband", **signals):
    return Port(f"mlx5_{number}/1", signals or {"up": 1}, model, link_layer)


def xid(code, number=0, **fields):
    return Event("xid", code=code, pci=pci(number), **fields)


class Rig:
    def __init__(self, rules=None, **timing):
        self.changes = ChangeSet(Snapshot())
        self.engine = RuleEngine(rules or builtin(), TimingOptions(**timing), self.changes)
        self.soak = Soak(self.engine, self.changes.undo)
        self.now = START

    def send(self, *gpus, node="n1", events=(), **fields):
        self.engine.ingest(Report(node, gpus=list(gpus) or None, events=list(events), **fields), self.now)
        self.advance()

    def advance(self):
        self.engine.advance(self.now)
        self.soak.advance(self.now, needs_verification=lambda active: False)

    def log(self, *events, **fields):
        """Events alone, with no `advance`."""
        self.engine.ingest(Report(fields.pop("node", "n1"), events=list(events), **fields), self.now)

    def run(self, seconds, *gpus, **fields):
        """Steps through the time, with this report (if any) at each step."""
        for _ in range(round(seconds / self.engine.timing.interval)):
            self.now += self.engine.timing.interval
            if gpus or fields:
                self.send(*gpus, **fields)
            self.advance()

    def restart(self):
        """A new engine from what the old one would have stored."""
        old, self.engine = self.engine, RuleEngine(self.engine.policy, self.engine.timing)
        self.soak = Soak(self.engine, self.changes.undo)
        for key, node in old.fleet.nodes.items():
            self.engine.fleet.restore_node(key, stored(node.record, NodeRecord))
        for case in old.findings:
            restore.reopen(self.engine, stored(case.finding, Finding), self.now)

    @property
    def node(self):
        return self.engine.fleet.find("n1")

    @property
    def findings(self):
        return [case.finding for case in self.engine.findings]

    @property
    def finding(self):
        (only,) = self.findings
        return only

    @property
    def rules(self):
        return sorted(finding.rule for finding in self.findings)

    @property
    def out(self):
        return strongest(finding.action for finding in self.findings if not finding.dry_run).out


def stored(value, kind):
    copy = msgspec.json.decode(msgspec.json.encode(value), type=kind)
    assert copy == value
    return copy
