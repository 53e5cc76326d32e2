"""Reads one GPU's identity and signals, as plain values in the shape of the model's `Gpu`."""

from collections.abc import Callable, Mapping
from typing import Any

import pynvml

from healthguard.vendors.nvidia.models import is_superchip
from healthguard.vendors.nvidia.nvml import links
from healthguard.vendors.nvidia.nvml.calls import (
    FUNCTION_NOT_FOUND,
    GPU_IS_LOST,
    NOT_SUPPORTED,
    RESET_REQUIRED,
    Field,
    NvmlCalls,
    scaled,
    total,
)
from healthguard.vendors.nvidia.temperatures import absolute_limit, limit_from_margin

MAX_PROCESSES = 64

# Field ids are numbers, because older releases of pynvml lack some of the names.
_RETIRED_SINGLE, _RETIRED_DOUBLE, _RETIRED_PENDING = 29, 30, 31
_POWER_CAP_NS, _THERMAL_NS = 74, 75
_MEMORY_TEMPERATURE, _SLOWDOWN_MARGIN, _RECOVERY_ACTION = 82, 194, 230
_REMAPS = (142, 143, 144, 145)  # correctable, uncorrectable, pending, failed
_FIELDS = (
    *(_RETIRED_SINGLE, _RETIRED_DOUBLE, _RETIRED_PENDING, *_REMAPS, _MEMORY_TEMPERATURE, _RECOVERY_ACTION),
    *(_POWER_CAP_NS, links.LINK_COUNT),
)
_REASONS = {"throttle_thermal": 0x60, "throttle_power_brake": 0x80, "throttle_hardware": 0x08, "throttle_power_cap": 4}
_NEEDS_RESET = {action: action not in (0, 3, 5) for action in range(8)}
_NEEDS_REBOOT = {action: action in (2, 7) for action in range(8)}
_SM_CLOCK, _CORE_SENSOR, _CORRECTED, _UNCORRECTED, _VOLATILE = 1, 0, 0, 1, 0
_SLOWDOWN_THRESHOLD, _MEMORY_THRESHOLD = 1, 2

Values = dict[str, float | None]
Fields = Mapping[Field, float | None]


def read_device(index: int, driver: str | None, constants: dict[str, float]) -> tuple[object | None, dict[str, Any]]:
    """Returns the GPU's handle, or None if it cannot be reached, and what is known about the GPU.

    `constants` keeps what never changes from one reading to the next, because reading it takes milliseconds.
    """
    call = NvmlCalls()
    gpu: dict[str, Any] = {"index": index}
    signals: Values = {}
    handle = call("DeviceGetHandleByIndex", index)
    if handle is not None:
        gpu |= _identity(call, handle)
        slowdowns = _slowdown_fields(driver)
        fields = call.fields(handle, _FIELDS + slowdowns)
        signals = _sensors(call, handle, fields) | _memory_health(call, handle, fields)
        signals |= _throttling(call, handle, fields, slowdowns) | links.nvlink_signals(call, handle, fields)
        signals |= _constants(call, handle, gpu, constants) | links.fabric(call, handle, gpu["model"])
        if signals["temperature_limit"] is None:
            signals["temperature_limit"] = _limit_from_margin(call, handle, signals["temperature"])
        if (action := fields.get(_RECOVERY_ACTION)) is not None:
            signals["reset_required"] = _NEEDS_RESET.get(int(action))
            signals["reboot_required"] = _NEEDS_REBOOT.get(int(action))
        _add_use(call, handle, gpu, signals)
    known = {name: float(value) for name, value in signals.items() if value is not None}
    if GPU_IS_LOST in call.errors:
        handle, known = None, {"lost": 1.0}
    elif known.keys() - {"memory_is_numa"}:
        known["lost"] = 0.0
    if RESET_REQUIRED in call.errors:
        known["reset_required"] = 1.0
    return handle, gpu | {"signals": known}


def _identity(call: NvmlCalls, handle: object) -> dict[str, Any]:
    pci = call("DeviceGetPciInfo", handle)
    return {
        "uuid": call("DeviceGetUUID", handle) or None,
        "pci": pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}",
        "model": call("DeviceGetName", handle) or None,
        "serial": call("DeviceGetSerial", handle) or None,
        "vbios": call("DeviceGetVbiosVersion", handle) or None,
        "minor": call("DeviceGetMinorNumber", handle),
    }


def _sensors(call: NvmlCalls, handle: object, fields: Fields) -> Values:
    return {
        "temperature": call.first(("DeviceGetTemperatureV", "DeviceGetTemperature"), handle, _CORE_SENSOR),
        "memory_temperature": fields.get(_MEMORY_TEMPERATURE) or None,
        "power": scaled(call("DeviceGetPowerUsage", handle), 1e-3),
        "power_limit": scaled(call("DeviceGetEnforcedPowerLimit", handle) or None, 1e-3),
        "sm_clock": call("DeviceGetClockInfo", handle, _SM_CLOCK),
        "pcie_width": call("DeviceGetCurrPcieLinkWidth", handle) or None,
        "pcie_width_max": call("DeviceGetMaxPcieLinkWidth", handle) or None,
        "pcie_replays": call("DeviceGetPcieReplayCounter", handle),
    }


def _constants(call: NvmlCalls, handle: object, gpu: dict[str, Any], known: dict[str, float]) -> Values:
    def threshold(kind: int) -> float | None:
        return absolute_limit(call("DeviceGetTemperatureThreshold", handle, kind))

    readers: dict[str, Callable[[], float | None]] = {
        "sm_clock_max": lambda: call("DeviceGetMaxClockInfo", handle, _SM_CLOCK) or None,
        "temperature_limit": lambda: threshold(_SLOWDOWN_THRESHOLD),
        "memory_temperature_limit": lambda: threshold(_MEMORY_THRESHOLD),
        "memory_is_numa": lambda: _memory_is_numa(call, handle, gpu["model"]),
    }
    values: Values = {}
    for name, read in readers.items():
        key = f"{gpu['uuid']} {name}"
        value = values[name] = known[key] if key in known else read()
        if gpu["uuid"] and value is not None:
            known[key] = value
    return values


def _memory_is_numa(call: NvmlCalls, handle: object, model: str | None) -> bool | None:
    """A superchip has no NUMA node if the driver manages its memory. Drivers that lack the call cannot do that."""
    node: int | None = call("DeviceGetNumaNodeId", handle)
    if node is not None:
        return node >= 0
    if call.last_error == FUNCTION_NOT_FOUND and model:
        return is_superchip(model)
    return False if call.last_error == NOT_SUPPORTED else None


def _limit_from_margin(call: NvmlCalls, handle: object, temperature: float | None) -> float | None:
    """NVIDIA means to stop giving absolute thresholds for Ada and later GPUs."""
    if (margin := call("DeviceGetMarginTemperature", handle)) is None:
        return None
    return limit_from_margin(temperature, margin, call.fields(handle, [_SLOWDOWN_MARGIN]).get(_SLOWDOWN_MARGIN))


def _memory_health(call: NvmlCalls, handle: object, fields: Fields) -> Values:
    rows = [fields.get(field) for field in _REMAPS]
    if None in rows:
        rows = call("DeviceGetRemappedRows", handle) or rows
    corrected, uncorrected, pending, failed = rows
    if pending is None:
        pending = fields.get(_RETIRED_PENDING)
    if pending is None:
        pending = call("DeviceGetRetiredPagesPendingStatus", handle)
    sram = call.filled("DeviceGetSramEccErrorStatus", handle, "c_nvmlEccSramErrorStatus_v1_t")
    repairs = call("DeviceGetRepairStatus", handle)
    return {
        "ecc_correctable": call("DeviceGetTotalEccErrors", handle, _CORRECTED, _VOLATILE),
        "ecc_uncorrectable": call("DeviceGetTotalEccErrors", handle, _UNCORRECTED, _VOLATILE),
        "remapped_rows": total(corrected, uncorrected),
        "retired_pages": total(fields.get(_RETIRED_SINGLE), fields.get(_RETIRED_DOUBLE)),
        "remap_pending": None if pending is None else bool(pending),
        "remap_failed": None if failed is None else bool(failed),
        "sram_threshold_exceeded": sram and bool(sram.bThresholdExceeded),
        "repair_pending": repairs and any(repairs),
        "memory_unrepairable": call.flag("DeviceGetUnrepairableMemoryFlag_v1", handle),
    }


def _slowdown_fields(driver: str | None) -> tuple[int, int, int]:
    """The ids for the nanoseconds of software thermal, hardware thermal and power brake slowdown.

    NVIDIA moved them in driver 580.82. On either side of that, the other three ids are settings of power smoothing.
    """
    version = [int(part) for part in (driver or "").split(".") if part.isdecimal()]
    return (251, 252, 253) if [575] <= version < [580, 82] else (269, 270, 271)


def _throttling(call: NvmlCalls, handle: object, fields: Fields, slowdowns: tuple[int, int, int]) -> Values:
    software, hardware, power_brake = slowdowns
    thermal = [fields[field] for field in (software, hardware) if field in fields]
    # The older field takes the driver milliseconds, so it is asked for only where the newer ones are missing.
    thermal = thermal or list(call.fields(handle, [_THERMAL_NS]).values())
    signals = {
        "throttle_thermal_seconds": scaled(total(*thermal), 1e-9),
        "throttle_power_brake_seconds": scaled(fields.get(power_brake), 1e-9),
        "throttle_power_cap_seconds": scaled(fields.get(_POWER_CAP_NS), 1e-9),
    }
    reasons = call.first(("DeviceGetCurrentClocksEventReasons", "DeviceGetCurrentClocksThrottleReasons"), handle)
    if reasons is not None:
        signals |= {name: bool(reasons & mask) for name, mask in _REASONS.items()}
    return signals


def _add_use(call: NvmlCalls, handle: object, gpu: dict[str, Any], signals: Values) -> None:
    """Memory, processes, MIG slices and utilisation."""
    signals |= _memory(call, handle)
    running = _running(call, handle)
    mode = call("DeviceGetMigMode", handle)
    if mode and mode[0]:
        parts = _mig_handles(call, handle)
        gpu["mig"] = [found for part in parts if (found := _slice(call, part))]
        # Without privilege, the GPU as a whole does not answer under MIG.
        if running is None and parts:
            lists = [_running(call, part) for part in parts]
            running = None if None in lists else [process for found in lists for process in found or ()]
        if signals["memory_used"] is None:
            instances = {part["instance"]: part for part in gpu["mig"]}.values()
            signals["memory_used"] = total(*(part["memory_used"] for part in instances))
    elif rates := call("DeviceGetUtilizationRates", handle):
        signals["util"] = rates.gpu / 100
    if running is not None:
        signals["processes"] = len(running)
        running.sort(key=lambda process: -(process.usedGpuMemory or 0))
        gpu["processes"] = [
            {"pid": process.pid, "name": _name(process.pid), "memory_used": process.usedGpuMemory}
            for process in running[:MAX_PROCESSES]
        ]


def _memory(call: NvmlCalls, handle: object) -> Values:
    """The first version of the call counts what the driver reserves as used."""
    memory = call("DeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2) or call("DeviceGetMemoryInfo", handle)
    return {"memory_used": memory and memory.used, "memory_total": memory and memory.total}


def _running(call: NvmlCalls, handle: object) -> list[Any] | None:
    names = ("DeviceGetComputeRunningProcesses_v3", "DeviceGetComputeRunningProcesses_v2")
    found: list[Any] | None = call.first(names, handle)
    return found


def _mig_handles(call: NvmlCalls, handle: object) -> list[object]:
    places = range(min(call("DeviceGetMaxMigDeviceCount", handle) or 0, 64))
    return [part for place in places if (part := call("DeviceGetMigDeviceHandleByIndex", handle, place)) is not None]


def _slice(call: NvmlCalls, handle: object) -> dict[str, Any] | None:
    instance = call("DeviceGetGpuInstanceId", handle)
    if instance is None:
        return None
    profile = (call("DeviceGetName", handle) or "").partition(" MIG ")[2]
    uuid = call("DeviceGetUUID", handle)
    return {"instance": instance, "uuid": uuid, "profile": profile or None, **_memory(call, handle)}


def _name(pid: int) -> str | None:
    try:
        with open(f"/proc/{pid}/comm", encoding="utf-8", errors="replace") as file:
            return file.read(64).strip() or None
    except OSError:
        return None
