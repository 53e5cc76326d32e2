import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from healthguard.core.fleet.dedup import MAX_RANGES, MAX_STEMS, SeenEventIds
from tests.rules.rig import stored


@given(st.lists(st.integers(-3, 40) | st.text("a-01", max_size=4), max_size=100))
def test_below_its_limits_it_is_a_set(ids):
    ledger, seen = SeenEventIds(), set()
    for one in ids:
        assert ledger.add(one) == (str(one) not in seen)
        seen.add(str(one))


@pytest.mark.parametrize("stem", ["", "kmsg-", "6b1f:"])
def test_a_flood_of_rising_ids_is_all_new_and_never_new_again(stem):
    ledger, ids = SeenEventIds(), [f"{stem}{n}" for n in sorted(random.Random(1).sample(range(10**6), 3000))]
    assert all(ledger.add(one) for one in ids)
    ledger = stored(ledger, SeenEventIds)
    assert not any(ledger.add(one) for one in ids)
    assert sum(map(len, ledger.stems.values())) <= 2 * MAX_RANGES


def test_opaque_ids_stay_bounded_and_do_not_push_out_sequence_numbers():
    ledger = SeenEventIds()
    ledger.add(7)
    assert all(ledger.add(f"{number}x") for number in range(3 * MAX_STEMS))
    assert len(ledger.stems) <= MAX_STEMS
    assert not ledger.add(7)
