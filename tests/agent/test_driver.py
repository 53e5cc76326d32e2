from healthguard.agent.driver import Driver
from healthguard.model.report import Gpu
from healthguard.vendors.probes import Reading


class Probe:
    def __init__(self, read):
        self.read = read


def test_a_reading_that_a_task_held_up_is_no_hang():
    probe = Probe(lambda _: Reading(hung=True))
    driver = Driver(probe)
    with driver.strained():
        assert driver.read(1).hung is None
    assert driver.read(1).hung is True

    def meets_a_task(_):
        with driver.strained():
            return Reading(hung=True)

    probe.read = meets_a_task
    assert driver.read(1).hung is None


def test_a_gpu_that_is_gone_is_known_but_not_by_its_index():
    readings = [Reading([]), Reading([Gpu("GPU-a", 3, "0000:3b:00", signals={"util": 1})])]
    driver = Driver(Probe(lambda _: readings.pop()))
    driver.read(1)
    assert (driver.read(1).gpus, driver.known()) == ([], [Gpu("GPU-a", None, "0000:3b:00")])
