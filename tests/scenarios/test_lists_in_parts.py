"""A script may post one GPU in each request. That misses no GPU, and hides none that is really gone."""

import random

import pytest

from healthguard.model.report import Event, Gpu, Report
from tests.core.world import FATAL, HEALTHY, MINUTE, RULES, World

MISSING = "  - {name: gone, when: missing, for: 30s, clear: 1m, severity: ticket, action: cordon}\n"


class Script(World):
    def __init__(self, source=None, every=10, shuffles=False):
        super().__init__(policy=RULES + MISSING)
        self.source, self.every, self.random = source, every, random.Random(1) if shuffles else None

    def run(self, seconds, slots=range(4), gap=0.01):
        for _ in range(seconds // self.every):
            self.now += self.every
            for slot in self.random.sample(slots, len(slots)) if self.random else slots:
                self.now += gap
                self.apply(Report("gpu1", source=self.source, gpus=[Gpu(f"GPU-{slot}", slot, signals=HEALTHY)]))
            self.settle()


@pytest.mark.parametrize(
    "script", [{"every": 1}, {"source": "site"}, {"every": MINUTE}, {"every": MINUTE, "shuffles": True}], ids=str
)
def test_one_gpu_in_each_request_misses_only_the_gpu_that_is_gone(script):
    site = Script(**script)
    site.run(3 * MINUTE)
    site.restart()
    site.run(3 * MINUTE)
    assert not site.store.findings
    site.run(4 * MINUTE, [0, 1, 3])
    assert site.out == {"gpu1"} and [one.subject for one in site.findings()] == ["GPU-2"]
    site.run(4 * MINUTE)
    assert not site.out


def test_a_slow_round_misses_nothing():
    site = Script()
    for slot in [0, 1, 2, 3] * 5:
        site.run(10, [slot], gap=15)
    assert not site.store.findings


@pytest.mark.parametrize(("slots", "out"), [([0, 1, 2, 3], set()), ([0, 1, 3], {"gpu1"}), ([0, 2, 3], {"gpu1"})])
def test_a_repair_is_proved_only_if_every_gpu_is_posted_again(slots, out):
    site = Script()
    site.run(MINUTE)
    site.apply(Report("gpu1", events=[Event(code=FATAL, index=1)]))
    site.run(MINUTE)
    site.now += 6 * MINUTE
    site.reboot("gpu1")
    site.settle()
    site.run(5 * MINUTE, slots)
    assert site.out == out
