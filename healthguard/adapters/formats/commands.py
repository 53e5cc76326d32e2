"""Splits a paste from a terminal into the output of each command."""

import re
from typing import NamedTuple

from healthguard.adapters.formats.sections import Section

_TOOLS = (
    "nvidia-smi|amd-smi|rocm-smi|dcgmi|ibstat|ibstatus|dmesg|journalctl|curl|cat|zcat|tail|grep|ssh|pdsh|clush|srun"
)
_HOST = r"\w[\w.-]{0,252}+"
_PROMPT = re.compile(
    r"^[ \t]*+(?:\(\S{1,60}\) )?"
    rf"(?:\[?[\w.-]{{1,64}}+@(?P<host>{_HOST})(?:[: ][^\n$#%>]{{0,200}}+|\])?[$#%>] ++"
    # A bare `#` can be a comment, and `+` is what `sh -x` prints.
    rf"|(?:[\w.~/-]{{0,60}}+ ?[$#%]|\++) (?=(?:sudo )?(?:\S{{0,100}}/)?(?:{_TOOLS})(?: |$)))"
    r"(?P<line>\S.*)",
    re.MULTILINE,
)
_SSH = re.compile(rf"(?:sudo )?ssh (?:-[46ACnqTtx]+ |-[a-zA-Z] ?\S+ )*+(?:\S+@)?(?P<host>{_HOST}) \S")


class Command(NamedTuple):
    line: str
    """What was typed. It is empty for the text before the first prompt."""
    host: str | None
    """Where it ran, if the prompt or an `ssh` says so."""
    output: Section


def by_command(section: Section) -> list[Command]:
    prompts = list(_PROMPT.finditer(section.text))
    before, *outputs = section.cut(prompt.start() for prompt in prompts)
    commands = [Command("", None, before)] if before.text.strip() else []
    for prompt, output in zip(prompts, outputs, strict=True):
        ssh = _SSH.match(prompt["line"])
        commands.append(Command(prompt["line"].strip(), ssh["host"] if ssh else prompt["host"], output))
    return commands
