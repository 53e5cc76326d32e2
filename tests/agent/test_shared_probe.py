from healthguard.agent.shared_probe import SharedProbe
from healthguard.model.report import Gpu
from healthguard.vendors.probes import GpuReading


class Probe:
    def __init__(self, read):
        self.read = read


def test_a_reading_that_a_task_held_up_is_no_hang():
    inner = Probe(lambda _: GpuReading(hung=True))
    probe = SharedProbe(inner)
    with probe.task_running():
        assert probe.read(1).hung is None
    assert probe.read(1).hung is True

    def meets_a_task(_):
        with probe.task_running():
            return GpuReading(hung=True)

    inner.read = meets_a_task
    assert probe.read(1).hung is None


def test_a_gpu_that_is_gone_is_known_but_not_by_its_index():
    readings = [GpuReading([]), GpuReading([Gpu("GPU-a", 3, "0000:3b:00", signals={"util": 1})])]
    probe = SharedProbe(Probe(lambda _: readings.pop()))
    probe.read(1)
    assert (probe.read(1).gpus, probe.known()) == ([], [Gpu("GPU-a", None, "0000:3b:00")])


def test_a_flag_counts_once_it_has_lasted_and_never_during_a_task():
    value, now = 1, 0
    probe = SharedProbe(Probe(lambda _: GpuReading(signals={"flag": value}, notes={"flag": "why"})), 120, lambda: now)
    seen = []
    for now, value in [(0, 1), (119, 1), (120, 1), (130, 0), (140, 1), (260, 1)]:  # noqa: B007
        seen.append(probe.read(1).signals.get("flag"))
    assert seen == [None, None, 1, 0, None, 1]
    with probe.task_running():
        assert probe.read(1) == GpuReading()
    assert probe.read(1) == GpuReading()
