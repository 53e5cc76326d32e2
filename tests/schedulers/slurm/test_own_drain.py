import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict, replace

from healthguard.adapters.schedulers.slurm import own_drain
from healthguard.adapters.schedulers.slurm.nodes import SlurmError, SlurmNode
from healthguard.model.directive import Cause
from healthguard.model.findings import Action, Severity
from healthguard.model.scheduling import MarkedFinding
from healthguard.model.signals import Scope

CAUSE = Cause(MarkedFinding("fatal", Scope.GPU, "GPU-0", Severity.PAGE, Action.CORDON, 1.0), "fatal: Xid 79")
IDLE = frozenset({"IDLE"})


class Racing:
    """Each call takes effect after some turns of the event loop."""

    def __init__(self, count, delays=()):
        self.nodes = {f"n{number}": SlurmNode(f"n{number}", IDLE, extra="theirs") for number in range(count)}
        self.delays = iter(delays)

    async def read(self, names=None):
        await self._delay()
        return {name: self.nodes[name] for name in names or self.nodes}

    async def write(self, updates):
        await self._delay()
        for name, update in updates.items():
            changes = {key: value for key, value in asdict(update).items() if value is not None}
            changes["state"] = IDLE | {"DRAIN"} if update.state == "DRAIN" else IDLE
            self.nodes[name] = replace(self.nodes[name], **changes)
        return {}

    async def _delay(self):
        for _ in range(next(self.delays, 1)):
            await asyncio.sleep(0)

    def drain(self, name, limit):
        return own_drain.drain(self, own_drain.intent_for(name, "train", "boot", [CAUSE]), limit)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(limit=st.integers(0, 7), delays=st.lists(st.integers(0, 6), max_size=60))
def test_no_race_leaves_more_than_the_limit_or_a_trace_on_the_others(limit, delays):
    slurm = Racing(6, delays)

    async def race():
        return await asyncio.gather(*(slurm.drain(name, limit) for name in slurm.nodes))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(own_drain, "MAX_PAUSE", 0)
        refused = asyncio.run(race())
    assert refused == ["DRAIN" in node.state for node in slurm.nodes.values()]
    assert sum(refused) <= limit and (limit < 6 or all(refused))
    assert all(bool(node.comment) == ("DRAIN" in node.state) for node in slurm.nodes.values())


def test_a_drain_that_cannot_be_counted_is_taken_back():
    class Uncountable(Racing):
        async def read(self, names=None):
            if names is None and "DRAIN" in self.nodes["n0"].state:
                raise SlurmError("no answer")
            return await super().read(names)

    slurm = Uncountable(1)
    with pytest.raises(SlurmError):
        asyncio.run(slurm.drain("n0", 1))
    assert slurm.nodes["n0"].state == IDLE


def test_a_node_that_is_down_is_not_refused_as_slurm_would_overwrite_its_reason():
    slurm = Racing(1)
    slurm.nodes["n0"] = before = SlurmNode("n0", frozenset({"DOWN"}), reason="new cables")
    assert not asyncio.run(slurm.drain("n0", None)) and slurm.nodes["n0"] == before
