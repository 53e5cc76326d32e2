"""What dcgm-exporter and node_exporter would leave in a Prometheus: a healthy, busy fleet, with planted faults.

Values follow from the time alone, so any stretch can be made without those before it.
"""

import random
import zlib
from collections import defaultdict

import numpy as np

HOUR = 3600
DAY = 24 * HOUR
START = 1_767_571_200
"""A Monday at midnight."""

UTIL = "DCGM_FI_DEV_GPU_UTIL"
TEMPERATURE = "DCGM_FI_DEV_GPU_TEMP"
POWER = "DCGM_FI_DEV_POWER_USAGE"
ECC = "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL"
REASONS = "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS"
XID = "DCGM_FI_DEV_XID_ERRORS"
BOOT = "node_boot_time_seconds"

# When free, when busy, and how far a busy GPU's reading wanders.
LEVELS = {
    UTIL: (0, 92, 8),
    TEMPERATURE: (31, 64, 6),
    POWER: (70, 560, 90),
    ECC: (0, 0, 0),
    REASONS: (1, 4, 0),
    XID: (0, 0, 0),
    "DCGM_FI_DEV_MEMORY_TEMP": (35, 70, 5),
    "DCGM_FI_DEV_SM_CLOCK": (345, 1950, 30),
    "DCGM_FI_DEV_FB_USED": (4, 70_000, 0),
    "DCGM_FI_DEV_FB_FREE": (80_996, 11_000, 0),
    "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL": (0, 0, 0),
    "DCGM_FI_DEV_ROW_REMAP_PENDING": (0, 0, 0),
    "DCGM_FI_DEV_ROW_REMAP_FAILURE": (0, 0, 0),
    "DCGM_FI_DEV_PCIE_REPLAY_COUNTER": (0, 0, 0),
    "DCGM_FI_DEV_PCIE_LINK_WIDTH": (16, 16, 0),
    "DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": (0, 0, 0),
    "DCGM_FI_PROF_SM_ACTIVE": (0, 0.78, 0.05),
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": (0, 0.45, 0.05),
}
_NOISE = np.random.default_rng(7).random(10_007)


class History:
    """Times that methods take are seconds from START. Each node runs one pod after another, with pauses between."""

    def __init__(self, nodes, gpus, length, metrics=tuple(LEVELS), every=60, labels=None):
        self.nodes = [f"gpu{number:03}" for number in range(nodes)]
        self.gpus, self.length, self.metrics, self.every, self.labels = gpus, length, metrics, every, labels or {}
        self.pods = {node: self._pods(node) for node in self.nodes}
        """For each node: from, to, and the pod's name, which is empty in a pause."""
        self._planted = defaultdict(list)
        self._silences = defaultdict(list)
        self._boots = defaultdict(list)

    def _pods(self, node):
        chance, spells, time = random.Random(node), [], -HOUR
        while time <= self.length:
            ends = time + chance.randrange(HOUR, 9 * HOUR)
            pause = ends + chance.choice([0, 90, 1200])
            spells += [(time, ends, f"train-{node}-{len(spells)}"), (ends, pause, "")]
            time = pause
        return spells

    def hold(self, node, since, until, pod):
        """One pod has the node for this time."""
        before = [(a, min(b, since), name) for a, b, name in self.pods[node] if a < since]
        after = [(max(a, until), b, name) for a, b, name in self.pods[node] if b > until]
        self.pods[node] = [*before, (since, until, pod), *after]

    def plant(self, node, gpu, metric, since, until, value):
        """`value` is a number, or a function of the seconds since `since`."""
        self._planted[node, gpu, metric].append((since, until, value))

    def silence(self, node, since, until):
        self._silences[node].append((since, until))

    def reboot(self, node, at, takes=240):
        self.silence(node, at, at + takes)
        self._boots[node].append(at + takes - 30)

    def uuid(self, node, gpu):
        return f"GPU-{zlib.crc32(node.encode()):08x}-0000-4000-8000-{gpu:012x}"

    def series(self, since=0, until=None, names=None):
        """Each series that has samples in this stretch: its labels, times since the epoch, and values."""
        until = self.length if until is None else min(until, self.length)
        metrics = [metric for metric in self.metrics if names is None or metric in names]
        for node in self.nodes:
            phase = 1 + zlib.crc32(node.encode()) % (self.every - 1)
            times = np.arange(max(0, since) // self.every * self.every + phase, until + 1, self.every)
            times = times[times >= since]
            for a, b in self._silences[node]:
                times = times[(times < a) | (times >= b)]
            if not len(times):
                continue
            holders = defaultdict(list)
            for a, b, pod in self.pods[node]:
                if a <= times[-1] and b > times[0]:
                    holders[pod].append(times[(times >= a) & (times < b)])
            for pod, pieces in holders.items():
                if len(own := np.concatenate(pieces)):
                    yield from self._gpus(node, pod, own, metrics)
            if names is None or BOOT in names:
                boots = np.array([-30 * DAY, *sorted(self._boots[node])])
                labels = {"__name__": BOOT, "job": "node", "instance": f"{node}.example.org:9100", **self.labels}
                yield labels, START + times, START + boots[np.searchsorted(boots, times) - 1]

    def _gpus(self, node, pod, times, metrics):
        stamps = START + times
        for gpu in range(self.gpus):
            uuid = self.uuid(node, gpu)
            labels = {"job": "dcgm", "instance": f"{node}:9400", "Hostname": node, "gpu": str(gpu), "UUID": uuid}
            labels |= {"modelName": "NVIDIA H100 80GB HBM3", **self.labels}
            labels |= {"exported_pod": pod, "exported_namespace": "research"} if pod else {}
            noise = _NOISE[(times // self.every + zlib.crc32(uuid.encode())) % len(_NOISE)]
            for metric in metrics:
                free, busy, wander = LEVELS[metric]
                if pod and wander:
                    values = (busy + wander * noise).round(0 if wander >= 1 else 6)
                else:
                    values = np.full(len(times), float(busy if pod else free))
                for since, until, value in self._planted.get((node, gpu, metric), ()):
                    within = (times >= since) & (times < until)
                    values[within] = value(times[within] - since) if callable(value) else value
                yield {"__name__": metric, **labels}, stamps, values
