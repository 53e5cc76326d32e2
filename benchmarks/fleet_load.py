"""A healthy, busy fleet's reports, as the agent sends them, and the connections that post them."""

import resource
import socket
import threading
import time

import msgspec
import numpy as np

from healthguard import __version__
from healthguard.model.repairs import Offers
from healthguard.model.report import Gpu, Job, Port, Process, Report
from healthguard.model.signals import Scope

INTERVAL = 10.0
PARTS = 8
"""GPUs in a node, and InfiniBand ports."""
VARIANTS = 61
"""Sets of values that are drawn for each round, and dealt out among the nodes."""
BOOT = "5c1f0a52-7b1e-4c0e-9d3a-000000000001"
EPOCH = 1.7e9
MARK = "@@@@@@"
"""Stands for a node's number, at the same length."""
MIB = 2**20

GAUGES = {
    Scope.GPU: {
        "util": (0.9, 1.0, 0.01),
        "sm_active": (0.6, 0.8, 1e-15),
        "sm_occupancy": (0.2, 0.4, 1e-15),
        "tensor_active": (0.3, 0.5, 1e-15),
        "dram_active": (0.2, 0.4, 1e-15),
        "temperature": (55, 70, 1),
        "memory_temperature": (60, 75, 1),
        "power": (500, 690, 1e-3),
        "sm_clock": (1905, 1980, 15),
        "memory_used": (60_000 * MIB, 60_008 * MIB, 2 * MIB),
    },
    Scope.PORT: {},
}
"""The least, the most and the step."""
RATES = {
    Scope.GPU: {"nvlink_sent": 2e6, "nvlink_received": 2e6},
    Scope.PORT: {"sent": 1e6, "received": 1e6, "transmit_wait": 50},
}
_ZERO = """pcie_replays ecc_correctable ecc_uncorrectable remapped_rows remap_pending remap_failed
    sram_threshold_exceeded throttle_thermal_seconds throttle_power_brake_seconds throttle_power_cap_seconds
    throttle_thermal throttle_power_brake throttle_hardware throttle_power_cap nvlink_errors fabric_unhealthy
    reset_required reboot_required lost left_behind repair_pending memory_unrepairable memory_is_numa
    nvlink_recoveries nvlink_recovery_failures fabric_waiting fabric_degraded"""
STEADY = {
    Scope.GPU: dict.fromkeys(_ZERO.split(), 0)
    | {"power_limit": 700, "pcie_width": 16, "pcie_width_max": 16, "nvlinks_up": 18, "sm_clock_max": 1980}
    | {"memory_total": 81_920 * MIB, "processes": 1, "temperature_limit": 92, "memory_temperature_limit": 95},
    Scope.PORT: {"up": 1, "speed": 400, "link_downs": 0, "link_recoveries": 0, "errors": 0, "discards": 0},
}
NAMES = {scope: [*GAUGES[scope], *RATES[scope], *STEADY[scope]] for scope in GAUGES}
CHANCE = np.random.default_rng(0)


def name_of(number):
    return f"node{number:06}"


def values(scope, count, now):
    """A line for each of the scope's NAMES."""
    lines = np.empty((len(NAMES[scope]), count))
    for line, name in zip(lines, NAMES[scope], strict=True):
        if name in GAUGES[scope]:
            least, most, step = GAUGES[scope][name]
            line[:] = (least + step * CHANCE.integers(0, round((most - least) / step) + 1, count)).round(
                15 if step < 1e-3 else 3
            )
        else:
            line[:] = round(RATES[scope][name] * (now - EPOCH)) if name in RATES[scope] else STEADY[scope][name]
    return lines


def template(now, fabric, events=()):
    """A report's body, with MARK for the node's number. One pod holds the GPUs. With `fabric`, there are ports."""
    gpus, ports = (
        [dict(zip(NAMES[scope], column, strict=True)) for column in values(scope, PARTS, now).T.tolist()]
        for scope in (Scope.GPU, Scope.PORT)
    )
    report = Report(
        f"node{MARK}",
        BOOT,
        source="agent",
        versions={"agent": __version__, "kernel": "6.8.0-60-generic", "driver": "580.105.08", "cuda": "13.0"},
        signals=dict.fromkeys(("driver_hung", "driver_failed", "fabric_manager_down"), 0),
        gpus=[_gpu(index, signals) for index, signals in enumerate(gpus)],
        ports=[Port(f"mlx5_{n}/1", one, "MT_0000000838", "infiniband", "28.39.1002") for n, one in enumerate(ports)],
        events=list(events),
        uptime=round(now - EPOCH, 3),
        offers=Offers(),
    )
    if not fabric:
        report.ports = None
        for gpu in report.gpus:
            gpu.nic = None
    return msgspec.json.encode(report)


def _gpu(index, signals):
    return Gpu(
        f"GPU-0{index}{MARK}-9c1d-4e6f-8a2b-3c4d5e6f7a8b",
        index,
        f"0000:{0x18 + index:02x}:00",
        "NVIDIA H100 80GB HBM3",
        f"165{index}000{MARK}",
        signals,
        [Job(f"research/train-{MARK}", team="research")],
        minor=index,
        vbios="96.00.99.00.01",
        processes=[Process(41_000 + index, "python", signals["memory_used"])],
        nvlink_peers=["nvswitch"],
        nic=f"mlx5_{index}",
    )


def body_of(number, text):
    return text.replace(MARK.encode(), b"%06d" % number)


class Load:
    """Each node posts once in INTERVAL, evenly spread, and reads each answer before it posts again.

    A node has a kept-alive connection of its own, unless the limit on open files makes nodes share them.
    """

    def __init__(self, port, tokens, fabric):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.connections = min(len(tokens), most - 1000, 24_000)
        self.answered, self._fabric = 0, fabric
        self._port, self._tokens, self._sockets = port, [token.encode() for token in tokens], {}
        self._error, self._stopping = None, False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping = True
        self._thread.join()
        for one in self._sockets.values():
            one.close()

    def check(self):
        if self._error:
            raise self._error
        return self.answered

    def _run(self):
        head = (
            b"POST /v1/reports HTTP/1.1\r\nHost: 127.0.0.1\r\nAccept-Encoding: identity\r\nContent-Length: %d\r\n"
            b"Content-Type: application/json\r\nAuthorization: Bearer %s\r\n\r\n%s"
        )
        due, gap = time.monotonic(), INTERVAL / len(self._tokens)
        try:
            while True:
                texts, now = {}, time.time()
                for number, token in enumerate(self._tokens):
                    if self._stopping:
                        return
                    if (variant := number % VARIANTS) not in texts:
                        texts[variant] = template(now, self._fabric)
                    if (early := due - time.monotonic()) > 0:
                        time.sleep(early)
                    # An agent that is held up sends its next report, not all that it missed.
                    due = max(due, time.monotonic() - 1) + gap
                    body = body_of(number, texts[variant])
                    self._idle(number % self.connections).sendall(head % (len(body), token, body))
        except Exception as error:
            self._error = error

    def _idle(self, place):
        if place not in self._sockets:
            self._sockets[place] = socket.create_connection(("127.0.0.1", self._port), timeout=120)
            return self._sockets[place]
        reply = b""
        while not reply.endswith(b"}"):
            part = self._sockets[place].recv(65536)
            assert part, "the server closed a connection"
            reply += part
        assert reply.startswith(b"HTTP/1.1 200"), reply
        self.answered += 1
        return self._sockets[place]
