"""What the errors of the amdgpu driver mean. They have no codes, so `errors.csv` gives a pattern for each."""

import csv
import re
from functools import cache
from pathlib import Path

from healthguard.model.events import UNLISTED, EventKind, Meaning, kernel_pattern, pci_in
from healthguard.model.report import Event
from healthguard.vendors.base import KernelParser

_LEAD = kernel_pattern(
    r"(?:amdgpu <PCI>: )?(?:amdgpu: |\[drm(?::[\w.]+(?: \[\w+\])?)?\] |\*ERROR\* |ERROR: |\{\d+\}\s*"
    r"|\[powerplay\] |socket: \d+,? die: \d+,? ){0,6}"
)
"""What the driver writes before the words of an error."""


@cache
def known_errors() -> tuple[tuple[re.Pattern[str], Meaning], ...]:
    """Each pattern matches the words that an error starts with."""
    rows = csv.DictReader(Path(__file__).with_name("errors.csv").read_text(encoding="utf-8").splitlines())
    return tuple((re.compile(rf"(?<!\w)(?:{row['pattern']})", re.IGNORECASE), Meaning.from_row(row)) for row in rows)


def _meaning(event: Event) -> Meaning:
    """The earliest match decides, because a process name, which a user chooses, follows the driver's own words."""
    text = event.text or ""
    matches = [(found.start(), meaning) for pattern, meaning in known_errors() if (found := pattern.search(text))]
    return min(matches, key=lambda match: match[0])[1] if matches else UNLISTED


class AmdKernelParser(KernelParser):
    def parse(self, text: str) -> Event | None:
        lead = _LEAD.match(text)
        if lead and "amdgpu" in lead[0] and any(pattern.match(text, lead.end()) for pattern, _ in known_errors()):
            return Event("amd", pci=pci_in(lead), text=text)
        return None


EVENT_KINDS = (
    EventKind(name="amd", meaning=_meaning, label="amdgpu", title="AMD error", depends_on_text=lambda code: True),
)
