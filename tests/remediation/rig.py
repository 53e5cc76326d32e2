"""A world whose nodes have jobs and agents, and which carries out the core's requests as `RemediationRunner` would."""

from dataclasses import dataclass, field

import msgspec

from healthguard.core.decision import DrainQuery, RepairRequest, WakeRequest
from healthguard.core.inputs import DrainAnswered, RunCommand, StartRequest
from healthguard.core.options import RemediationOptions
from healthguard.core.remediation import transitions
from healthguard.model.commands import Command, CommandRequest
from healthguard.model.remediation import Remediation
from healthguard.model.repairs import Offers, Purpose, Task, TaskOutcome
from healthguard.model.report import Event, Gpu, Job, Report
from tests.core.cluster import Cluster
from tests.core.world import HEALTHY, MINUTE, World, names

RULES = """
version: 1
rules:
  - {name: fatal, xid: [48, 79, 154], severity: page, action: evict, repair: [reset, reboot, power-cycle]}
  - {name: patient, xid: [95], severity: ticket, action: cordon, repair: true}
  - {name: manual, xid: [92], severity: ticket, action: cordon}
  - {name: clearing, xid: [119], severity: page, action: evict}
  - {name: narrow, xid: [120], severity: page, action: evict, target: gpu}
  - {name: trial, xid: [140], severity: page, action: evict, repair: true, dry_run: true}
  - {name: stuck, when: reset_required, severity: page, action: cordon, repair: true}
"""
RESETTABLE, OFF_BUS, PATIENT, MANUAL, CLEARING, NARROW, TRIAL = 48, 79, 95, 92, 119, 120, 140
SOAK = 2 * MINUTE
BUDGET = "the disruption budget ml/train allows no eviction"


@dataclass
class Agent:
    uuid: str
    repairs: tuple = ("reset", "reboot", "power-cycle")
    checks: tuple = ()
    signals: dict = field(default_factory=lambda: HEALTHY | {"reset_required": 0})
    jobs: list | None = None
    boot: int = 1
    failing: set = field(default_factory=set)
    hanging: set = field(default_factory=set)
    down: bool = False
    outcomes: dict = field(default_factory=dict)
    outcome: TaskOutcome | None = None


def slurm(count=4):
    return Cluster("slurm", names(count), drains=True)


class TableWatcher:
    """Notes each row of the transition table that is taken, and fails if a step changes in any other way."""

    def __init__(self):
        self.rows, self._steps = [], {}
        self._take, transitions._take = transitions._take, self._take_and_note

    def _take_and_note(self, row, context):
        key, before = context.node.key, context.record.step
        assert before == self._steps.get(key) and before in row.from_steps
        self._take(row, context)
        self._steps[key] = before if row.next_step == transitions.SAME else row.next_step
        self.rows.append(row)

    def check(self, site):
        for key, record in site.core._remediation.records.items():
            assert record.step == self._steps.get(key)
            assert msgspec.json.decode(site.store.records["journey"][key], type=Remediation) == record

    def forget_steps(self):
        self._steps.clear()

    def stop(self):
        transitions._take = self._take


class Site(World):
    def __init__(self, *clusters, nodes=4, checks=(), life=None, max_out="3", **options):
        clusters = clusters or (Cluster("k8s", names(nodes)),)
        self.agents = {name: Agent(f"GPU-{name}", checks=checks) for name in clusters[0].nodes}
        self.steps = []
        """The node and the name of each step that was really run."""
        self.ids, self.asked, self.wakes = [], 0, []
        self.runner_stopped = False
        options.setdefault("policy", RULES)
        super().__init__(*clusters, max_out=max_out, life=RemediationOptions(**life or {}), **options)
        self.wait(30)

    def tell(self, name, *events):
        agent = self.agents[name]
        jobs = None if agent.jobs is None else [Job(job) for job in agent.jobs]
        gpu = Gpu(uuid=agent.uuid, index=0, pci="0000:3b:00", signals=agent.signals, jobs=jobs)
        offers = Offers(agent.repairs, agent.checks)
        report = Report(name, f"boot-{agent.boot}", gpus=[gpu], events=list(events), offers=offers)
        report.outcome = agent.outcome
        self.core.apply(report, self.now)

    def xid(self, code, *nodes, text=None):
        for name in nodes:
            self.tell(name, Event(code=code, index=0, text=text))
        self.settle(judge=False)

    def reboot(self, node):
        self.agents[node].boot += 1
        super().reboot(node)

    def wait(self, seconds, step=30):
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.now + step)
            for name, agent in self.agents.items():
                if not agent.down:
                    self.tell(name)
            self.settle()

    def settle(self, judge=True):
        super().settle(judge)
        for _ in range(3):
            if self.store.down or not self.requests:
                return
            self._ask()
            super().settle(judge)
            if not self.runner_stopped:
                self._start()
                self._obey()

    def _ask(self):
        clusters = {cluster.name: cluster for cluster in self.clusters}
        for query in [one for one in self.requests if isinstance(one, DrainQuery)]:
            cluster = clusters[query.scheduler]
            if self.apply(StartRequest(query)) and not cluster.mute:
                self.asked += 1
                self.apply(DrainAnswered(query, cluster.empty(query.request), self.now))

    def _start(self):
        for request in [one for one in self.requests if isinstance(one, RepairRequest)]:
            if self.apply(StartRequest(request)) and request.scheduler:
                next(one for one in self.clusters if one.name == request.scheduler).reboots.append(request.node)
                self._run(request.key, Task(request.attempt, Purpose.REPAIR, request.step, None))

        for request in [one for one in self.requests if isinstance(one, WakeRequest)]:
            if self.apply(StartRequest(request)):
                self.wakes.append(request.node)

    def _obey(self):
        for name, agent in self.agents.items():
            if agent.down or not (task := self.directive(name).task):
                continue
            if task.id not in agent.outcomes and task.boot_id == f"boot-{agent.boot}":
                agent.outcomes[task.id] = self._run(name, task)
            agent.outcome = agent.outcomes.get(task.id)

    def _run(self, name, step):
        """Every test holds remediation to these assertions."""
        assert step.id not in self.ids, "an attempt was started twice"
        assert step.id.encode() in self.store.records["journey"][name], "it was started before it was stored"
        assert not self.core.queries.pause
        assert step.purpose is Purpose.CHECK or not self.core._planner.exceeded(name)
        for cluster in self.clusters:
            assert not cluster.work.get(name), "a step ran on a node that is not empty"
            assert cluster[name].stopped_by != "others" or self.options.remediation.repair_despite
            assert cluster[name].action.out or cluster[name].stopped_by == "others", "the node was not closed"
        self.ids.append(step.id)
        self.steps.append((name, step.name))
        agent = self.agents[name]
        if step.name in agent.hanging:
            return None
        if step.name in ("reboot", "power-cycle") and step.name not in agent.failing:
            self.reboot(name)
        return TaskOutcome(step.id, step.name not in agent.failing, "it broke" if step.name in agent.failing else "")

    def until_back(self, name="gpu1"):
        """Returns how long it took."""
        began = self.now
        while name in self.out:
            assert self.now - began < 60 * MINUTE, self.progress(name)
            self.wait(30)
        return self.now - began

    def pause(self, paused=True):
        self.apply(RunCommand(Command.PAUSE if paused else Command.UNPAUSE, CommandRequest(), "ana"))

    def ran(self, name="gpu1"):
        return [step for node, step in self.steps if node == name]

    def progress(self, name="gpu1"):
        return self.core.queries.progress(name, self.now)

    def step(self, name="gpu1"):
        return (progress := self.progress(name)) and progress.step

    def tickets(self, rule="stalled"):
        return [message for message in self.firing("tickets") if message.findings[0].rule == rule]

    def ticket(self, rule="stalled"):
        (message,) = self.tickets(rule)
        return message.summary
