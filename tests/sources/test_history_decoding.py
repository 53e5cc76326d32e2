import msgspec
import numpy as np
import pytest

from healthguard.adapters.sources.history import chunks
from healthguard.adapters.sources.history.chunks import Grid
from healthguard.vendors.metrics import UNKNOWN

GRID = Grid(first=120_000, step=60_000, size=2, lead=1)
NAN = np.nan
SERIES = [
    ({"__name__": "a", "gpu": "0"}, [[60, "1"], [100.5, "2"], [120, "3"]], [1, 3, NAN, NAN]),
    ({"__name__": "b", "gpu": "0"}, [[60, "1"], [100.5, "2"], [120, "3"]], [1, 3, NAN, NAN]),
    ({"__name__": "a", "gpu": "1"}, [], None),
    ({"gpu": '"__name__":"c"'}, [[120, "NaN"], [180, "1e3"]], [NAN, UNKNOWN, 1000, NAN]),
    ({"__name__": "a", "gpu": "2"}, [[0, "5"], [300, "5"]], None),
    ({"gpu": "3", "__name__": "é.x"}, [[0, "4"], [240, "6"]], [NAN, NAN, NAN, 6]),
]


@pytest.mark.parametrize("at_once", [1, 2, 512])
@pytest.mark.parametrize("indent", [-1, 0, 2])
def test_series_come_out_the_same_however_they_are_spaced_and_batched(monkeypatch, at_once, indent):
    monkeypatch.setattr(chunks, "AT_ONCE", at_once)
    texts = (msgspec.json.encode({"metric": labels, "values": values}) for labels, values, _ in SERIES)
    answer = [msgspec.Raw(msgspec.json.format(text, indent=indent)) for text in texts]
    batch = chunks.decode(GRID, answer[:1], answer[1:])
    assert [one.labels for one in batch.series()] == [labels for labels, _, line in SERIES if line]
    np.testing.assert_array_equal(batch.lines, [line for _, _, line in SERIES if line])
    times = {at: samples[0].tolist() for at, samples in batch.samples.items()}
    assert times == {1: [60_000, 100_500, 120_000], 2: [120_000, 180_000], 3: [240_000]}
