from healthguard.adapters.store.store import Backlog
from healthguard.model.records import Changes
from tests.store.samples import NOW, finding, message, queued, sending


async def test_the_latest_cleared_findings_are_counted(store):
    findings = [finding("open"), *(finding(f"f{n}", cleared=NOW + n) for n in range(5))]
    await store.commit(Changes(findings={one.id: one for one in findings}))
    assert [await store.crowded_before(most) for most in (1, 5, 6)] == [NOW + 4, NOW, None]


async def test_only_messages_that_are_over_or_have_no_notifier_are_dropped(store):
    await store.commit(sending(message("over"), message("over", "resolved"), message("true")))
    await store.commit(sending(message(), channel="gone"))
    assert await store.drop_undelivered(NOW, ["pager"]) == 0
    assert await store.drop_undelivered(NOW + 1, ["pager"]) == 3
    assert await queued(store) == [message("true")] and store.backlogs == {"pager": Backlog(pending=1)}
    assert await store.drop_undelivered(NOW + 1, []) == 1
