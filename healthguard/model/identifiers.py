"""Compares the ids of boots and GPUs. Senders spell one id in different ways, and some send a placeholder for none."""

import re

NO_VALUE = (
    r"\[.*\]|n/?a|-*|err!|unknown(?: error)?|not (?:supported|available|found)|insufficient permissions"
    r"|gpu (?:is lost|requires reset).*"
)
"""A pattern for what the vendors' tools print in place of any value that they cannot read."""
_NO_ID = r"<.*>|[-0{}?_ ]*|0x0+|error|none|null|nil|undefined|unavailable|not specified"
"""These are no ids, but some are real values of other fields, as `0` and `None` are."""
_BLANK = re.compile(f"{NO_VALUE}|{_NO_ID}", re.IGNORECASE)
_NO_GPU_UUID = re.compile(r"mig-.*|gpu-(?:[-0]{16,}|[-f]{32,})?|[-f]{32,}", re.IGNORECASE)
_PUNCTUATION = re.compile(r"^urn:uuid:|[-{}\s\"']")


def is_blank(text: str | None) -> bool:
    """Whether the text only says that a value could not be read, as `[N/A]` and a row of zeros do."""
    return not text or _BLANK.fullmatch(text.strip()) is not None


def gpu_uuid(text: str | None) -> str | None:
    """None for a blank, and for the UUID of a MIG slice, which changes whenever the GPU is partitioned again."""
    if not text or is_blank(text) or _NO_GPU_UUID.fullmatch(text.strip()):
        return None
    # A script may number its GPUs, as in `GPU-0` and `GPU-0-0`. Only a long row of zeros is a blank.
    is_numbered = text[4:5] == "0" and not text[4:].strip("0-_")
    return None if text[:4].lower() == "gpu-" and not is_numbered and is_blank(text[4:]) else text


def uuid_key(uuid: str) -> str:
    """Equal for all spellings of one GPU's UUID."""
    return _PUNCTUATION.sub("", uuid.strip().lower().removeprefix("gpu-"))


def boot_key(boot_id: str) -> str:
    """Equal for all spellings of one boot's id. The kernel writes it with dashes, and the journal without."""
    return _PUNCTUATION.sub("", boot_id.lower())


def same_boot(one: str | None, other: str | None) -> bool:
    """A boot that is not known is the same as no other."""
    return bool(one and other and (one == other or boot_key(one) == boot_key(other)))
