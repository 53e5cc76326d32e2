from healthguard.model.records import Changes
from tests.core.world import MINUTE, World


async def test_a_timer_goes_on_from_what_the_store_kept(store):
    world = World(policy="rules:\n  - {name: warm, when: temperature > 80, for: 10m, severity: ticket}")
    changes, commit = Changes(), world.store.commit
    world.store.commit = lambda more: (changes.absorb(more), commit(more))
    world.measure("gpu1", temperature=85)
    world.wait(6 * MINUTE, MINUTE)
    await store.commit(changes)
    snapshot = await store.load()
    world.store.snapshot = lambda: snapshot
    world.restart()
    world.wait(3 * MINUTE, MINUTE)
    assert not world.findings()
    world.wait(3 * MINUTE, MINUTE)
    assert world.rules("gpu1") == {"warm"}
