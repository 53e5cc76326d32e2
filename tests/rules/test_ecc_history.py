import msgspec

from healthguard.core.core import Core
from healthguard.core.fleet.ecc_history import MAX_POINTS, MAX_REMOVED_GPUS
from healthguard.core.options import CoreOptions
from healthguard.model.records import RecordKind
from healthguard.model.report import Gpu, Report
from healthguard.policy.compiler import parse_policy
from tests.core.world import HOUR, RULES, Store


class Bench:
    def __init__(self):
        self.now, self.store, self.writes = 1_800_000_000.0, Store(), 0
        self.restart()

    def restart(self):
        self.core = Core(parse_policy(RULES), CoreOptions(), self.now, self.store.snapshot())

    def send(self, node="n1", uuid="GPU-a", events=(), boot_id="b1", after=10, **signals):
        self.now += after
        gpu = Gpu(uuid, 0, "0000:3b:00", "H100", f"S-{uuid}", signals, vbios=f"V-{uuid}")
        self.core.apply(Report(node, boot_id, gpus=[gpu], events=list(events), versions={"driver": "580"}), self.now)
        changes = self.core.step(self.now).changes
        self.writes += (RecordKind.NODE, node) in changes.records
        self.store.commit(changes)

    def pasts(self):
        return msgspec.json.decode(self.store.records[RecordKind.NODE]["n1"]).get("pasts", {})

    def points(self, signal):
        return [point["values"][signal] for point in self.pasts()["GPU-a"]["points"]]


def test_steady_counts_are_not_written_again_even_after_a_restart():
    bench = Bench()
    bench.send(ecc_correctable=0, remapped_rows=0)
    assert bench.pasts() == {}
    bench.send(ecc_correctable=7, remapped_rows=1)
    writes = bench.writes
    for _ in range(2):
        bench.send(after=HOUR, ecc_correctable=7, remapped_rows=1)
        bench.send(after=HOUR, remapped_rows=1)
        bench.restart()
    assert bench.writes == writes
    bench.send(ecc_correctable=0, remapped_rows=1)
    assert bench.points("ecc_correctable") == [7, 0]


def test_a_storm_is_written_seldom_and_does_not_push_out_a_remap():
    bench = Bench()
    for step in range(1, 181):
        bench.send(ecc_correctable=step, remapped_rows=int(step >= 100))
    assert bench.points("ecc_correctable") == [1, 61, 100, 160]
    assert bench.writes == 4
    for step in range(1000, 1100):
        bench.send(after=HOUR, ecc_correctable=step, remapped_rows=1)
    points = bench.points("ecc_correctable")
    assert (len(points), points[0], 100 in points, points[-1]) == (MAX_POINTS, 1, True, 1099)


def test_only_so_many_replaced_gpus_are_kept():
    bench = Bench()
    for number in range(MAX_REMOVED_GPUS + 10):
        bench.send(uuid=f"GPU-{number}", boot_id=f"b{number}", retired_pages=1)
    assert len(bench.pasts()) == MAX_REMOVED_GPUS + 1
    assert "GPU-0" not in bench.pasts()
