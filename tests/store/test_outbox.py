import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.adapters.store.outbox import DeliveryResult
from healthguard.adapters.store.store import Backlog, Store
from healthguard.model.messages import Delivery
from healthguard.model.records import Changes
from tests.store.samples import message, queued, sending


async def first_entry(store):
    return await store.entry((await store.waiting("pager"))[0][0])


async def test_a_newer_firing_message_takes_the_place_of_one_that_waits(store):
    await store.commit(sending(message("a"), message("b")))
    for turn in range(20):
        await store.commit(sending(message("a", summary=f"update {turn}")))
    assert await queued(store) == [message("a", summary="update 19"), message("b")]
    assert store.backlogs == {"pager": Backlog(pending=2)}


async def test_nothing_is_replaced_across_a_resolve(store):
    story = [message(summary="first"), message(status="resolved"), message(summary="relapse")]
    for each in story:
        await store.commit(sending(each))
    assert await queued(store) == story


@pytest.mark.parametrize("error", [None, "HTTP 400"])
async def test_the_answer_to_an_older_message_does_not_finish_the_newer(store, error):
    await store.commit(sending(message(summary="older")))
    in_flight = await first_entry(store)
    await store.commit(sending(message(summary="newer")))
    await store.finish([DeliveryResult(in_flight, error)])
    assert await queued(store) == [message(summary="newer")]
    assert (store.backlogs["pager"].pending, store.backlogs["pager"].total) == (1, 2)


async def test_a_delivered_message_is_not_replaced(store):
    await store.commit(sending(message(summary="older")))
    await store.finish([DeliveryResult(await first_entry(store))])
    await store.commit(sending(message(summary="newer")))
    assert await queued(store) == [message(summary="newer")]


async def test_one_commit_can_replace_more_messages_than_a_query_names(store):
    for summary in ("older", "newer"):
        await store.commit(sending(*(message(f"k{n}", summary=summary) for n in range(1100))))
    assert store.backlogs == {"pager": Backlog(pending=1100)}


async def test_counts_and_the_last_refusal_survive_a_restart(store, state):
    await store.commit(sending(*map(message, "abcd")))
    for error in ("HTTP 400", "HTTP 413", None):
        await store.finish([DeliveryResult(await first_entry(store), error)])
    await store.close()
    again = await Store.open(state)
    assert store.backlogs == again.backlogs == {"pager": Backlog(1, 1, 2, "HTTP 413")}
    await again.close()


DELIVERY = st.tuples(st.sampled_from("xy"), st.sampled_from("ab"), st.sampled_from(["firing", "firing", "resolved"]))


@settings(max_examples=15)
@given(st.lists(st.lists(DELIVERY, max_size=6), max_size=6))
def test_the_queue_matches_a_plain_list_however_commits_are_batched(new_state, commits):
    async def check(state):
        store = await Store.open(state)
        expected = {"x": [], "y": []}
        for turn, commit in enumerate(commits):
            changes = Changes()
            for place, (channel, key, status) in enumerate(commit):
                new = message(key, status, f"{turn}.{place}")
                changes.deliveries.append(Delivery(channel, new))
                queue = expected[channel]
                earlier = [index for index, each in enumerate(queue) if each.key == key]
                if earlier and queue[earlier[-1]].status == status == "firing":
                    queue[earlier[-1]] = new
                else:
                    queue.append(new)
            await store.commit(changes)
        found = {channel: await queued(store, channel) for channel in expected}
        await store.close()
        assert found == expected
        assert store.backlogs == {channel: Backlog(len(queue)) for channel, queue in expected.items() if queue}

    asyncio.run(check(new_state()))
