"""Whatever happens in whatever order. The rig itself asserts that steps run once, stored, on closed and empty nodes."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.core.world import MINUTE, names
from tests.remediation.rig import (
    BUDGET,
    CLEARING,
    MANUAL,
    OFF_BUS,
    PATIENT,
    RESETTABLE,
    SOAK,
    Site,
    TableWatcher,
    slurm,
)

nodes = st.sampled_from(names(4))
codes = st.sampled_from([RESETTABLE, OFF_BUS, PATIENT, MANUAL, CLEARING])
steps = st.sets(st.sampled_from(["reset", "reboot", "power-cycle", "diag"]), max_size=2)


class Remediations(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.watcher = TableWatcher()

    def teardown(self):
        self.watcher.stop()

    @initialize(
        in_slurm=st.booleans(),
        busy=st.sets(nodes, max_size=2),
        flaky=st.sets(nodes),
        sick=st.dictionaries(nodes, codes, min_size=1, max_size=3),
    )
    def begin(self, in_slurm, busy, flaky, sick):
        life = {"max_disrupting": 1, "evict_deadline": 4 * MINUTE, "repairing_timeout": 4 * MINUTE}
        self.site = Site(*([slurm()] if in_slurm else []), checks=("diag",), life=life)
        self.faulted = {}
        """By node: when it last had a fault, and how many steps had run by then."""
        for node in flaky:
            self.agent_changes(node, {"diag"}, set())
        for node in sorted(busy):
            self.job_lands(node, protected=True)
        for node, code in sick.items():
            self.fault(node, code)

    @rule(node=nodes, code=codes)
    def fault(self, node, code):
        self.faulted[node] = self.site.now, len(self.site.ran(node))
        self.site.xid(code, node)

    @rule(node=nodes, protected=st.booleans())
    def job_lands(self, node, protected):
        if node not in self.site.out:
            job = f"{node}-{self.site.now}"
            self.site.cluster.work[node] = [job]
            self.site.cluster.protected |= {job: BUDGET} if protected else {}

    @rule(node=nodes)
    def jobs_end(self, node):
        self.site.cluster.work[node] = []

    @rule(node=nodes, failing=steps, hanging=steps)
    def agent_changes(self, node, failing, hanging):
        self.site.agents[node].failing, self.site.agents[node].hanging = failing, hanging

    @rule(node=nodes)
    def person_reboots(self, node):
        self.site.wait(10)
        self.site.reboot(node)

    @rule(failure=st.sampled_from(["mute", "slow", "failing"]), on=st.booleans())
    def scheduler_falters(self, failure, on):
        setattr(self.site.cluster, failure, on)

    @rule(on=st.booleans())
    def runner_lags(self, on):
        self.site.runner_stopped = on

    @rule(on=st.booleans())
    def pause(self, on):
        self.site.pause(on)

    @rule()
    def crash(self):
        self.site.restart()

    @rule(ticks=st.sampled_from([1, 4, 12]))
    def time_passes(self, ticks):
        for _ in range(ticks):
            self.site.wait(30)
            self.limits_hold()

    @invariant()
    def steps_follow_the_table(self):
        self.watcher.check(self.site)

    @invariant()
    def limits_hold(self):
        site = self.site
        remediations = site.core._remediation.records
        assert sum(one.step == "repairing" or one.evicting_since is not None for one in remediations.values()) <= 1
        for node, remediation in remediations.items():
            if remediation.step == "back" and node in self.faulted and remediation.since > self.faulted[node][0]:
                time, before = self.faulted.pop(node)
                assert remediation.since - time >= SOAK
                assert site.ran(node)[before:][-1:] == ["diag"]
                assert (remediation.attempts[-1].name, remediation.attempts[-1].ok) == ("diag", True)


TestRemediations = Remediations.TestCase
TestRemediations.settings = settings(max_examples=80, stateful_step_count=30)
