"""The JSON of `rocm-smi --json`, with any of its `--show` options.

It has no temperature limits and no error counts. `pcie clock level` is not read, because an idle card shows fewer lanes
there. `Unique ID` is not the UUID that amd-smi gives.
"""

import re

from healthguard.model.errors import Problem
from healthguard.model.report import Gpu, Report, normal_pci
from healthguard.model.signals import Scope
from healthguard.vendors import readings
from healthguard.vendors.base import Parsed
from healthguard.vendors.json_output import documents
from healthguard.vendors.readings import Units, plausible, quantity, words

SOURCE = "rocm-smi"

_Card = dict[str, str]
"""The values by key, which is in lower case and has no spaces or punctuation."""

_MARK = re.compile(r'"card[0-9]+"\s*+:\s*+\{')
_CARD = re.compile(r"card([0-9]{1,4})")
_BYTES: Units = {"": 1}
_HOT_SPOT = ("Temperature (Sensor junction) (C)", "temperature_hotspot (C)")

# For each signal, the first key that has a value is used. Those with an underscore come from `--showmetrics`.
_FIELDS: dict[str, tuple[Units, tuple[str, ...]]] = {
    "util": (readings.PERCENT, ("GPU use (%)", "Current GPU use", "average_gfx_activity (%)")),
    "dram_active": (readings.PERCENT, ("GPU Memory Read/Write Activity (%)", "average_umc_activity (%)")),
    "memory_used": (_BYTES, ("VRAM Total Used Memory (B)",)),
    "memory_total": (_BYTES, ("VRAM Total Memory (B)",)),
    "temperature": (
        readings.CELSIUS,
        (*_HOT_SPOT, "Temperature (Sensor edge) (C)", "temperature_edge (C)", "Temperature (Sensor #1) (C)"),
    ),
    "memory_temperature": (
        readings.CELSIUS,
        ("Temperature (Sensor memory) (C)", "Temperature (Sensor mem) (C)", "temperature_mem (C)"),
    ),
    "power": (
        readings.WATTS,
        (
            "Current Socket Graphics Package Power (W)",
            "Average Graphics Package Power (W)",
            "current_socket_power (W)",
            "average_socket_power (W)",
        ),
    ),
    "power_limit": (readings.WATTS, ("Max Graphics Package Power (W)",)),
    "sm_clock": (readings.MEGAHERTZ, ("sclk clock speed:", "current_gfxclk (MHz)")),
    "pcie_replays": (readings.COUNT, ("PCIe Replay Count", "pcie_replay_count_acc (Count)")),
}
_NEVER_ZERO = {"temperature", "memory_temperature", "power", "power_limit"}


def parse_rocm_smi(text: str, node: str, file: str) -> Parsed:
    """The documents of several calls add up, and the last value of a key is used."""
    problems: list[Problem] = []
    cards: dict[int, _Card] = {}
    system: _Card = {}
    for document in documents(text, _MARK, file, problems):
        for name, values in document.items() if isinstance(document, dict) else ():
            if found := _CARD.fullmatch(name):
                cards.setdefault(int(found[1]), {}).update(_card(values))
            elif name == "system":
                system |= _card(values)
    gpus = [_gpu(index, card, file, problems) for index, card in sorted(cards.items())]
    if any(gpu.signals for gpu in gpus):
        blank = (gpu.index for gpu in gpus if not gpu.signals)
        problems += (Problem(file, None, f"card{index} has no reading; it is asleep or hung") for index in blank)
    versions = {"driver": driver} if (driver := _first(system, "Driver version")) else {}
    return Parsed([Report(node, source=SOURCE, versions=versions, gpus=gpus)] if gpus else [], problems)


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _card(values: object) -> _Card:
    return {_key(name): str(value) for name, value in values.items()} if isinstance(values, dict) else {}


def _first(card: _Card, *names: str) -> str | None:
    return next(filter(None, (words(card.get(_key(name))) for name in names)), None)


def _gpu(index: int, card: _Card, file: str, problems: list[Problem]) -> Gpu:
    gpu = Gpu(
        index=index,
        pci=normal_pci(_first(card, "PCI Bus") or ""),
        model=_first(card, "Card Series", "Device Name"),
        serial=serial if (serial := _first(card, "Serial Number") or "").strip("0x") else None,
        vbios=_first(card, "VBIOS version"),
    )
    for signal, (units, names) in _FIELDS.items():
        for name in names:
            try:
                value = quantity(card.get(_key(name), "").strip("()"), units)
            except ValueError as error:
                problems.append(Problem(file, None, f"card{index}, {name}: {error}"))
                continue
            if (value or signal not in _NEVER_ZERO) and (found := plausible(Scope.GPU, {signal: value})):
                gpu.signals |= found
                if signal == "temperature":
                    gpu.signals["temperature_is_hot_spot"] = float(name in _HOT_SPOT)
                break
    return gpu
