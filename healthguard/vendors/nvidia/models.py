"""What follows from the name of a GPU's model, for sources that do not say it."""

import re

# Only GPUs from Hopper on register with a fabric, and only those that can be wired to an NVSwitch.
_WITHOUT_FABRIC = re.compile(
    r"pcie|tesla|geforce|quadro|titan|rtx|\bH\d+ NVL\b|\b(?:[AKLMPTV]\d{1,4}[A-Z]?|GB10)\b", re.IGNORECASE
)
_SUPERCHIP = re.compile(r"\b(?:G[HB]|VR)[1-9]00\b", re.IGNORECASE)


def may_have_fabric(model: str | None) -> bool:
    """True also for a model that is not known."""
    return not _WITHOUT_FABRIC.search(model or "")


def is_superchip(model: str | None) -> bool:
    """Whether the GPU shares coherent memory with its CPU, as GH200 does. By default, that memory is a NUMA node."""
    return bool(_SUPERCHIP.search(model or ""))
