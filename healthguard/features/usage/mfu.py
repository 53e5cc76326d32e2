"""Model FLOPS utilisation: the share of its GPUs' peak arithmetic that a training job turns into tokens.

Six operations for each parameter and token is the usual estimate for a dense transformer. It leaves attention out, and
for a mixture of experts the job must state its active parameters.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping

PEAK_TFLOPS = {
    "A10": 125.0,
    "A30": 165.0,
    "A100": 312.0,
    "A800": 312.0,
    "L40": 181.0,
    "L40S": 362.0,
    "H20": 148.0,
    "H100": 989.0,
    "H100 PCIe": 756.0,
    "H100 NVL": 835.0,
    "H200": 989.0,
    "H200 NVL": 835.0,
    "GH200": 989.0,
    "B200": 2250.0,
    "GB200": 2500.0,
    "MI250X": 191.5,  # For each of its two dies, which the driver shows as GPUs.
    "MI300X": 1300.0,
    "MI325X": 1300.0,
    "MI355X": 2500.0,
}
"""BF16 without sparsity, by the words that a model's name must have."""


def words_of(model: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W_]+", model.casefold()))


def peak_flops(model: str | None, extra: Mapping[str, float] | None = None) -> float | None:
    """`extra` is the site's own table, in TFLOPS, and has priority. Within a table, the entry with most words wins."""
    words = words_of(model or "")
    for table in (extra or {}, PEAK_TFLOPS):
        if fitting := [name for name in table if words_of(name) <= words]:
            return table[max(fitting, key=lambda name: len(words_of(name)))] * 1e12
    return None


def mfu(
    parameters: float | None,
    tokens_per_second: float | None,
    models: Iterable[str | None],
    extra: Mapping[str, float] | None = None,
) -> float | None:
    """A ratio. `models` has an entry for each of the job's GPUs. None if anything is unknown."""
    if parameters is None or tokens_per_second is None or not (parameters > 0 and tokens_per_second >= 0):
        return None
    peak = 0.0
    for model, count in Counter(models).items():
        if (each := peak_flops(model, extra)) is None:
            return None
        peak += each * count
    ratio = 6 * parameters * tokens_per_second / peak if peak else math.nan
    return ratio if math.isfinite(ratio) else None
