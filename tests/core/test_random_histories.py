"""Random faults, admins, slow and failing writes, crashes and lost databases, against what must always hold."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from healthguard.core.options import GroupLimit, Quota
from healthguard.model.findings import HOLD, UNREADABLE_MARK, Action, State, strongest
from healthguard.model.hosts import HostSet
from healthguard.model.records import RecordKind
from healthguard.model.scheduling import Owner
from healthguard.model.selector import Selector
from tests.core.cluster import Cluster
from tests.core.operating import operate
from tests.core.world import DAY, FATAL, HEALTHY, MINUTE, NOTED, WORN, World, names

NODES = names(5)
nodes = st.sampled_from(NODES)
GROUPS = [NODES[:3], NODES[1:4]]
sides = st.sampled_from([0, 1])


class History(RuleBasedStateMachine):
    @initialize(limit=st.sampled_from([1, 2, 3]), groups=st.sampled_from([[], GROUPS[:1], GROUPS]))
    def begin(self, limit, groups):
        self.limit, self.groups, self.theirs = limit, groups, set()
        self.allowed, self.untouchable = None, {}
        per_group = tuple(GroupLimit(str(one), Quota.parse("1"), match=Selector(HostSet(*one))) for one in groups)
        self.world = World(
            Cluster("k8s", NODES[:3]), Cluster("slurm", NODES[2:], drains=True), max_out=str(limit), per_group=per_group
        )
        self.world.after_write = self.check_safety

    def check_safety(self):
        assert len(self.world.out) <= self.limit
        assert all(len(self.world.out.intersection(group)) <= 1 for group in self.groups)
        assert self.allowed is None or self.world.out <= self.allowed, "a node went out during a pause"
        for node, before in self.untouchable.items():
            assert self.writes_to(node) <= before, "a node was written to during its maintenance"
        for cluster, node in self.theirs:
            assert (cluster[node].stopped_by, cluster[node].their_reason) == (Owner.OTHERS, "theirs")

    def writes_to(self, node):
        return sum(intent.node == node for intent in self.world.writes)

    def flying(self):
        """Writes that have begun cannot be called back."""
        return [key for link in self.world.links.values() for key in link.flying]

    @rule(verb=st.sampled_from(["hold", "release"]), node=nodes)
    def hold_or_release(self, verb, node):
        operate(self.world, verb, node)

    @rule(node=nodes, seconds=st.sampled_from([0, 100]))
    def silence(self, node, seconds):
        operate(self.world, "silence", node, seconds=seconds)

    @rule(paused=st.booleans())
    def pause(self, paused):
        self.allowed, before = None, self.world.out | set(self.flying())
        operate(self.world, "pause" if paused else "unpause")
        if paused and not self.world.store.down:
            self.allowed = before

    @rule(node=nodes, seconds=st.sampled_from([0, DAY]))
    def maintenance(self, node, seconds):
        self.untouchable.pop(node, None)
        before = self.writes_to(node) + self.flying().count(node)
        operate(self.world, "maintenance", node, seconds=seconds)
        if seconds and not self.world.store.down:
            self.untouchable[node] = before

    def cluster_of(self, node, side):
        return [cluster for cluster in self.world.clusters if node in cluster.nodes][-side]

    @rule(faulty=st.lists(nodes, min_size=1, max_size=3), code=st.sampled_from([FATAL, WORN, NOTED]))
    def xid(self, faulty, code):
        self.world.xid(code, *faulty)

    @rule(
        node=nodes,
        signals=st.sampled_from([{}, {"temperature": 99}, {"throttle_power_brake": 1}, {"remap_pending": 1}]),
    )
    def measure(self, node, signals):
        self.world.measure(node, **signals)

    @rule(seconds=st.sampled_from([1, 70, 200]))
    def wait(self, seconds):
        self.world.wait(seconds, step=MINUTE)

    @rule(node=nodes)
    def repair(self, node):
        self.world.repair(node)

    @rule(
        node=nodes,
        side=sides,
        deed=st.sampled_from(["cordon", "uncordon", "recreate", "damage_mark"]),
        noticed=st.booleans(),
    )
    def admin(self, node, side, deed, noticed):
        cluster = self.cluster_of(node, side)
        if deed == "cordon":
            cluster.cordon(node, "theirs")
            self.theirs.add((cluster, node))
        else:
            getattr(cluster, deed)(node)
            if deed != "damage_mark":
                self.theirs.discard((cluster, node))
        if noticed:
            self.world.settle()

    @rule(side=sides, trouble=st.sampled_from([None, "slow", "failing", "loses_replies"]))
    def scheduler_trouble(self, side, trouble):
        for name in ("slow", "failing", "loses_replies"):
            setattr(self.world.clusters[side], name, name == trouble)

    @rule(node=nodes)
    def land_one_write(self, node):
        for link in self.world.links.values():
            if node in link.flying:
                link.land(node)

    @rule(down=st.booleans())
    def store_trouble(self, down):
        self.world.store.down = down

    @rule(listed_first=st.booleans())
    def restart(self, listed_first):
        self.world.restart(listed_first)
        self.world.list_nodes()

    @rule()
    def lose_database(self):
        # Only the database knows of a message that no mark records, so nothing is owed for earlier ones.
        self.world.sent.clear()
        self.allowed, self.untouchable = None, {}
        self.world.lose_database()

    def teardown(self):
        if not hasattr(self, "world"):
            return
        world = self.world
        world.store.down = False
        for side in (0, 1):
            self.scheduler_trouble(side, None)
        self.pause(False)
        for node in NODES:
            self.maintenance(node, 0)
            self.silence(node, 0)
        world.wait(2, step=1)
        self.check_nodes_match_findings()
        self.check_at_rest()
        self.heal()
        assert (world.findings(), world.out, world.firing("pager"), world.firing("tickets")) == ([], set(), [], [])
        assert not world.store.records.get(RecordKind.PLACEMENT) and not world.store.records.get(RecordKind.INCIDENT)
        self.check_nodes_match_findings()
        self.check_at_rest()

    def heal(self):
        for cluster in self.world.clusters:
            for node in list(cluster.nodes):
                if UNREADABLE_MARK in self.world.rules(node):
                    cluster.recreate(node)
                    self.theirs.discard((cluster, node))
        for node in NODES:
            if HOLD in self.world.rules(node):
                operate(self.world, "release", node)
            self.world.reboot(node)
            self.world.signals[node] = HEALTHY
        self.world.wait(20 * MINUTE, step=2 * MINUTE)

    def check_nodes_match_findings(self):
        world, wanting = self.world, set()
        for cluster in world.clusters:
            for name, node in cluster.nodes.items():
                findings = [finding for finding in world.findings(name) if finding.rests_until is None]
                wanted = strongest(finding.action for finding in findings)
                if wanted.out:
                    wanting.add(name)
                if UNREADABLE_MARK in world.rules(name):
                    continue
                assert (node.state is State.HEALTHY) == (not findings)
                assert (node.mark is None) == (wanted is Action.NONE)
                if wanted.out and name not in world.core._planner.out:
                    assert node.action is Action.AVOID
                    assert world.firing("pager") or {one.rule for one in findings if one.action.out} == {HOLD}
                elif wanted.out and cluster.drains:
                    assert node.stopped_by is not Owner.NOBODY
                else:
                    assert node.action is wanted
        out = world.core._planner.out
        full = {node for group in self.groups if out.intersection(group) for node in group}
        assert out <= wanting and len(out) <= self.limit
        assert len(out) == self.limit or wanting - out <= full, "a node waits though there is a place for it"

    def check_at_rest(self):
        world = self.world
        decision = world.core.step(world.now)
        assert not decision.writes and not decision.changes
        before = len(world.writes), len(world.sent)
        world.restart()
        assert (len(world.writes), len(world.sent)) == before


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=120, stateful_step_count=30)
