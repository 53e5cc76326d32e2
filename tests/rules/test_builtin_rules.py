"""Built-in rules at their thresholds, to the report. policies/*.test.yaml has a test and a near miss for every rule."""

import pytest

from healthguard.model.report import Job
from tests.rules.rig import Rig, gpu, port, xid


def logs(*codes, apart=0):
    def play(rig):
        for code in codes:
            rig.log(xid(code))
            rig.now += apart

    return play


def shows(seconds, **signals):
    return lambda rig: rig.run(seconds, gpu(**signals))


def grows(seconds, per_step):
    return lambda rig: [rig.run(10, gpu(ecc_correctable=per_step * step)) for step in range(seconds // 10)]


def flickers(name):
    return lambda rig: [rig.run(10, gpu(**{name: step % 4 > 0})) for step in range(150)]


def then(*plays):
    return lambda rig: [play(rig) for play in plays]


def flag(name):
    return shows(10, **{name: 1}), shows(10, **{name: 0})


def sends(seconds, *gpus, **fields):
    return lambda rig: rig.run(seconds, *gpus, **fields)


def falls(name, before, after, hold):
    return tuple(then(shows(10, **{name: before}), shows(time, **{name: after})) for time in (hold + 10, hold))


def port_becomes(ports, hold):
    return tuple(then(sends(10, ports=[port(up=1, speed=400)]), sends(time, ports=ports)) for time in (hold + 10, hold))


def counts(name, values):
    return lambda rig: [rig.run(10, gpu(**{name: n}), ports=[port(**{name: n})]) for n in values]


def keeps_counting(name):
    return counts(name, range(0, 600, 10)), counts(name, [0] + [10**6] * 90)


HELD = [Job("1")]
CASES = {
    "fatal-xid": (logs(79), logs(94)),
    "degrading-xid": (logs(92), logs(13)),
    "unknown-xid": (logs(9999), logs(45)),
    "application-xid": (logs(13), logs(45)),
    "repeated-context-timeout": (logs(109, 109, 109, apart=10_000), logs(109, 109, 109, apart=11_000)),
    "uncorrectable-ecc": flag("ecc_uncorrectable"),
    "remap-pending": flag("remap_pending"),
    "remap-failed": flag("remap_failed"),
    "sram-threshold-exceeded": flag("sram_threshold_exceeded"),
    "correctable-ecc-rate": (grows(20, 1001), grows(20, 1000)),
    "correctable-ecc-storm": (grows(420, 11_000), then(grows(90, 10**6), shows(600, ecc_correctable=8 * 10**6))),
    "reset-required": flag("reset_required"),
    "gpu-lost": flag("lost"),
    "vendor-unhealthy": falls("vendor_unhealthy", 0, 1, 120),
    "sustained-thermal-throttle": (shows(620, throttle_thermal=1), flickers("throttle_thermal")),
    "power-brake": (shows(620, throttle_power_brake=1), flickers("throttle_power_brake")),
    "overheating": (shows(310, temperature=96), shows(600, temperature=95, throttle_thermal=0)),
    "gpu-missing": tuple(then(sends(10, gpu(0), gpu(1)), shows(seconds)) for seconds in (190, 180)),
    "pcie-link-narrow": falls("pcie_width", 16, 8, 300),
    "nvlink-down": falls("nvlinks_up", 18, 17, 300),
    "nvlink-errors": keeps_counting("nvlink_errors"),
    "nvlink-fabric-unhealthy": falls("fabric_unhealthy", 0, 1, 600),
    "port-missing": port_becomes([], 300),
    "port-down": port_becomes([port(up=0)], 600),
    "port-slow": port_becomes([port(up=1, speed=200)], 600),
    "port-flapping": (counts("link_downs", [7, 8, 9, 10]), counts("link_downs", [7, 8, 9])),
    "port-errors": keeps_counting("errors"),
    "driver-hung": (sends(130, signals={"driver_hung": 1}), sends(120, signals={"driver_hung": 1})),
    "left-behind": flag("left_behind"),
    "stranded-allocation": (shows(7210, jobs=HELD, util=0), shows(7200, jobs=HELD, util=0)),
    "silent-telemetry": (then(shows(10), lambda rig: rig.run(900)), then(shows(10), lambda rig: rig.run(890))),
}


@pytest.mark.parametrize("rule", CASES)
def test_it_fires_and_has_a_near_miss(rule):
    for play, expected in zip(CASES[rule], (True, False), strict=True):
        rig = Rig()
        play(rig)
        assert (rule in rig.rules) is expected


def test_the_storm_rule_works_with_a_report_every_two_minutes():
    rig = Rig()
    for step in range(5):
        rig.send(gpu(ecc_correctable=17_700 * 120 * step))
        rig.run(120)
    assert "correctable-ecc-storm" in rig.rules
