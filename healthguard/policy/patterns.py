"""Refuses a site's kernel pattern if it would match far more, or far less, than its author means."""

import re

from healthguard.model.patterns import Pattern, compile_pattern

MAX_LENGTH = 200
MIN_LETTERS = 8
MIN_LETTERS_ANYWHERE = 12

_LIKE_REGEX = re.compile(r"\\|\.[*+]|^\^|\$$|\(\?|\[\^|\[(?:0-9|a-z|A-Z|a-f)")
_TIME_STAMP = re.compile(r"\[ *(?:\d+\.\d+|\*)\]|kernel:")
_VENDORS_OWN = re.compile(r"NVRM: Xid|(?:nvidia-nvswitch\S* )?SXid")
_ORDINARY = (
    "Linux version 6.8.0-45-generic (buildd@builder) #45-Ubuntu SMP PREEMPT_DYNAMIC",
    "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64 570.86.15 Release Build",
    "NVRM: GPU at PCI:0000:3b:00: GPU-00000000-1111-2222-3333-444444444444",
    "nvidia 0000:3b:00.0: enabling device (0140 -> 0142)",
    "nvidia-nvswitch0: open (major=510)",
    "nvidia-nvlink: Nvlink Core is being initialized, major device number 240",
    "nvidia-modeset: Loading NVIDIA Kernel Mode Setting Driver for UNIX platforms",
    "nvidia-uvm: Loaded the UVM driver, major device number 508.",
    "amdgpu 0000:c3:00.0: amdgpu: MEM ECC is active.",
    "mlx5_core 0000:5e:00.0: firmware version: 28.39.1002",
    "mlx5_core 0000:5e:00.0 eth2: Link up",
    "pcieport 0000:00:01.1: AER: enabled with IRQ 26",
    "nvme nvme0: 64/0/0 default/read/poll queues",
    "EXT4-fs (nvme0n1p2): mounted filesystem with ordered data mode. Quota mode: none.",
    "XFS (md0): Ending clean mount",
    "EDAC MC0: Giving out device to module skx_edac controller Skylake Socket#0 IMC#0",
    "Lustre: Mounted scratch-client",
    "IPv6: ADDRCONF(NETDEV_CHANGE): eth0: link becomes ready",
    "cni0: port 1(veth1a2b3c4d) entered forwarding state",
    "device veth1a2b3c4d entered promiscuous mode",
    "audit: type=1400 audit(1700000000.123:45): operation=profile_load",
    "systemd[1]: Started Journal Service.",
)
"""What healthy nodes log."""


def checked_pattern(text: str) -> str:
    """Raises ValueError with the cause."""
    text = " ".join(text.split())
    if len(text) > MAX_LENGTH:
        raise ValueError(f"a pattern has at most {MAX_LENGTH} characters; the start of a message is enough")
    if found := _LIKE_REGEX.search(text):
        raise ValueError(
            f"a pattern is not a regular expression, and '{found[0]}' looks like one; write the message's own text, "
            "with * for any text, <name> for a word and <a|b> for a choice"
        )
    for pattern in compile_pattern(text):
        _check(pattern)
    return text


def _check(pattern: Pattern) -> None:
    fixed = " ".join(pattern.words)
    if "|" in fixed:
        raise ValueError("write a choice as <a|b>, and match a real '|' with *")
    if _TIME_STAMP.match(pattern.start):
        raise ValueError("a pattern starts where the message starts, after the time stamp and 'kernel:'")
    if _VENDORS_OWN.match(pattern.start):
        raise ValueError("an Xid or SXid is found by its code; give it a class under 'xid_classes'")
    least = MIN_LETTERS if pattern.start else MIN_LETTERS_ANYWHERE
    if sum(map(str.isalnum, fixed)) < least:
        raise ValueError(f"the pattern would match too many messages; give at least {least} letters of fixed text")
    if ordinary := next((text for text in _ORDINARY if pattern.match(text) is not None), None):
        raise ValueError(f"the pattern also matches what a healthy node logs: '{ordinary}'")
