"""A machine with NVIDIA GPUs: a stand-in libnvidia-ml.so.1 that the real pynvml loads, and its controls.

    nvml = FakeNvml(tmp_path / "nvml", gpus=8)
    subprocess.Popen(..., env=os.environ | nvml.env)    # or nvml.apply(monkeypatch) before `open_probe()`
    nvml.set(3, temperature=91, processes={4242: 2**30})

Changes show at the library's next call. A value of None is not supported, and an `Error` fails with that code.
"""

import atexit
import enum
import fcntl
import functools
import shutil
import subprocess
import tempfile
from importlib.metadata import files
from pathlib import Path

GIB = 2**30
NVSWITCH = 0xFF
"""In `peers`, which otherwise has the bus at the far end of each link."""


class Error(enum.IntEnum):
    NO_PERMISSION = 4
    DRIVER_NOT_LOADED = 9
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    VERSION_MISMATCH = 18
    UNKNOWN = 999


# An idle, healthy H100, in NVML's own units.
HEALTHY = {
    "model": "NVIDIA H100 80GB HBM3",
    "vbios": "96.00.99.00.01",
    "temperature": 41,
    "memory_temperature": 48,
    "slowdown_temperature": 89,
    "memory_max_temperature": 95,
    "temperature_margin": 46,
    "slowdown_margin": -2,
    "numa_node": None,
    "power_mw": 72_000,
    "power_limit_mw": 700_000,
    "sm_clock": 1410,
    "sm_clock_max": 1980,
    "util_percent": 0,
    "memory_used": 0,
    "memory_total": 80 * GIB,
    "processes": {},
    "mig": None,
    "clock_reasons": 1,
    "ecc_correctable": 0,
    "ecc_uncorrectable": 0,
    "sram_threshold_exceeded": 0,
    "recovery_action": 0,
    "rows_correctable": 0,
    "rows_uncorrectable": 0,
    "remap_pending": 0,
    "remap_failed": 0,
    "channel_repair_pending": 0,
    "tpc_repair_pending": 0,
    "unrepairable_memory": 0,
    "retired_single": None,
    "retired_double": None,
    "retired_pending": None,
    "power_cap_ns": 0,
    "software_thermal_ns": 0,
    "hardware_thermal_ns": 0,
    "power_brake_ns": 0,
    "power_smoothing": None,
    "pcie_width": 16,
    "pcie_width_max": 16,
    "pcie_replays": 0,
    "links": [1] * 18,
    "peers": [NVSWITCH] * 18,
    "nvlink_sent_kib": 0,
    "nvlink_received_kib": 0,
    "nvlink_replays_total": None,
    "nvlink_recoveries_total": None,
    "replays_per_link": 0,
    "recoveries_per_link": 0,
    "crc_errors_per_link": 0,
    "effective_errors_per_link": None,
    "recovery_events_per_link": None,
    "failed_recoveries_per_link": None,
    "fabric_state": 3,
    "fabric_status": 0,
    "fabric_mask": 0,
    "fabric_summary": 1,
    "gpm": 1,
    "graphics_percent": 0,
    "sm_percent": 0,
    "occupancy_percent": 0,
    "tensor_percent": 0,
    "dram_percent": 0,
    "error": 0,
    "hang": 0,
    "crash": 0,
}


def install():
    if not shutil.which("gcc") or not Path("/usr/include/stdio.h").exists():
        subprocess.run([Path(__file__).parents[2] / "scripts/apt-install", "gcc", "libc6-dev"], check=True)


@functools.cache
def _build(old):
    install()
    folder = Path(tempfile.mkdtemp(prefix="fake-nvml-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    header = next(file for file in files("nvidia-nvml-dev") if file.name == "nvml.h").locate()
    flags = ["-shared", "-fPIC", "-pthread", "-Wall", "-Wno-deprecated-declarations", *(["-DOLD"] if old else [])]
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", *flags, "-isystem", header.parent, "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


def _lines(prefix, values):
    for key, value in values.items():
        if isinstance(value, Error):
            yield f"{prefix}{key} {'' if key == 'error' else '!'}{value.value}\n"
        elif key == "mig":
            yield f"{prefix}mig_mode {int(value is not None)}\n"
            for place, part in enumerate(value or ()):
                yield from _lines(f"{prefix}mig{place}.", part)
        elif key == "peers":
            yield from _lines(f"{prefix}peers.", {f"link{link}": bus for link, bus in enumerate(value or ())})
        elif isinstance(value, dict):
            yield f"{prefix}{key} {len(value)}\n"
            for place, (pid, used) in enumerate(value.items()):
                yield f"{prefix}pid{place} {pid}\n{prefix}used{place} {used}\n"
        elif isinstance(value, list):
            yield f"{prefix}{key} {len(value)}\n"
            yield from _lines(prefix, {f"link{link}": state for link, state in enumerate(value)})
        elif value is not None:
            yield f"{prefix}{key} {value if isinstance(value, str) else int(value)}\n"


class FakeNvml:
    def __init__(self, folder, gpus=2, old=False):
        """`old` is a driver that lacks the newer functions and fields."""
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.env = {"LD_LIBRARY_PATH": str(_build(old)), "FAKE_NVML": str(self.folder)}
        for name in ("held", "watching", "xids", "violations", "inits"):
            (self.folder / name).touch()
        self._system = {"driver": "470.256.02" if old else "580.105.08", "cuda": 11040 if old else 13000}
        self._gpus = [
            HEALTHY | {"uuid": f"GPU-{n:08x}-{self.folder.name}", "bus": 0x18 + n, "serial": f"16500{n}", "minor": n}
            for n in range(gpus)
        ]
        self._generation = 0
        self._write()

    def apply(self, monkeypatch):
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        return self

    def uuid(self, gpu):
        return self._gpus[gpu]["uuid"]

    def pci(self, gpu):
        return f"0000:{self._gpus[gpu]['bus']:02x}:00"

    def set(self, gpu, **values):
        """Takes the keys of HEALTHY, `uuid`, `bus`, `serial` and `minor`.

        `processes` maps pids to bytes. `mig` lists slices: each an `instance`, and any of those keys.
        """
        assert values.keys() <= self._gpus[gpu].keys(), values.keys() - self._gpus[gpu].keys()
        self._gpus[gpu].update(values)
        self._write()

    def system(self, **values):
        """Takes `driver`, `cuda`, `init_ms`, and `error`, `hang` and `crash` for every call."""
        self._system.update(values)
        self._write()

    def hang(self, forever=False):
        """Calls block until `recover`. With `forever`, those that have begun never return."""
        self.system(hang=2 if forever else 1)

    def crash(self):
        self.system(crash=1)

    def unload(self):
        self.system(error=Error.DRIVER_NOT_LOADED)

    def lose(self, gpu):
        self.set(gpu, error=Error.GPU_IS_LOST)

    def remove(self, gpu):
        """The driver no longer counts it, and those after it move up."""
        del self._gpus[gpu]
        self._write()

    def recover(self):
        """Ends every hang, crash and error, and loads the driver."""
        for values in (self._system, *self._gpus):
            values.update(error=0, hang=0, crash=0)
        self._write()

    def xid(self, gpu, code):
        """Only those who are `watching` hear it."""
        with (self.folder / "xids").open("a") as file:
            file.write(f"{gpu} {code}\n")

    @property
    def held(self):
        """Whether a process has NVML open, which would block a GPU reset."""
        return self._locked("held")

    @property
    def watching(self):
        return self._locked("watching")

    @property
    def violations(self):
        """Calls made outside init and shutdown, and things that were not freed."""
        return (self.folder / "violations").read_text().splitlines()

    @property
    def inits(self):
        """The pid behind each attempt to start NVML."""
        return [int(pid) for pid in (self.folder / "inits").read_text().split()]

    def _locked(self, name):
        with (self.folder / name).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _write(self):
        lines = list(_lines("", self._system | {"count": len(self._gpus)}))
        for index, gpu in enumerate(self._gpus):
            lines += _lines(f"{index}.", gpu)
        self._generation += 1
        (self.folder / f"state.{self._generation}").write_text("".join(lines))
        (self.folder / "next").symlink_to(f"state.{self._generation}")
        (self.folder / "next").replace(self.folder / "state")
