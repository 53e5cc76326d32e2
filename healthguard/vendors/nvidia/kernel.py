"""Finds the faults in the kernel messages of NVIDIA's GPU driver (NVRM) and its NVSwitch driver."""

from healthguard.model.events import kernel_pattern, pci_in
from healthguard.model.report import Event
from healthguard.model.text import one_line
from healthguard.vendors.base import MAX_TEXT, KernelParser

_MAX_DEVICES = 1024

_NVRM = kernel_pattern(r"NVRM:\s*(?:GPU\d+:? )?")
_XID = kernel_pattern(r"Xid\s*\(<PCI>(?:\s[^)]{0,40})?\):\s*(?P<code>\d{1,9})\b")
_OFF_BUS = kernel_pattern(r"(?:GPU (?:at )?<PCI>:? )?(?:GPU )?has fallen off the bus")
_INIT_FAILED = kernel_pattern(r"(?:GPU <PCI>: )?(?:RmInitAdapter failed|(?P<echo>rm_init_adapter(?:\(\d+\))? failed))")
_IDENTITY = kernel_pattern(r"GPU at <PCI>: (?P<uuid>GPU-[\w-]{1,64})")
_NOTICE_START = kernel_pattern(r"The NVIDIA GPU <PCI>")
_NOTICE_MIDDLE = kernel_pattern(r"\(PCI ID:|installed in this system")
_NOTICE_END = kernel_pattern(r"(?:has )?fallen off the bus")
_SXID = kernel_pattern(
    r"(?:nvidia-nvswitch\d*: )?SXid\s*\(<PCI>\):\s*(?P<code>\d{1,9})\b(?P<detail>, (?:Severity \d|Data \{))?"
)


class NvidiaKernelParser(KernelParser):
    """Reads the messages of one boot in order. A *notice* is a message that the driver spreads over several lines.

    A line that only repeats the line before it gives no second event. Those are an SXid's `Severity` and `Data` lines,
    and the `rm_init_adapter` line. Without the line before it, each of them is an event.
    """

    def __init__(self, uuids: dict[str, str]) -> None:
        super().__init__(uuids)
        self._notice: tuple[str | None, str] | None = None
        """The PCI address and the text so far of an unfinished notice."""
        self._failed_init: Event | None = None
        self._last_sxid: dict[str | None, int] = {}

    def parse(self, text: str) -> Event | None:
        if lead := _NVRM.match(text):
            event = self._driver_message(text, lead.end())
        else:
            event = self._switch_message(text) or self._continue_notice(text, 0)
        self.unfinished = self._notice is not None
        return event

    def _driver_message(self, text: str, start: int) -> Event | None:
        failed_init, self._failed_init = self._failed_init, None
        if self._notice and (_NOTICE_MIDDLE.match(text, start) or _NOTICE_END.match(text, start)):
            return self._continue_notice(text, start)
        self._notice = None
        if found := _XID.match(text, start):
            return Event("xid", code=int(found["code"]), pci=pci_in(found), text=text)
        if found := _OFF_BUS.match(text, start):
            return Event("fallen_off_bus", pci=pci_in(found), text=text)
        if _NOTICE_END.match(text, start):
            return Event("fallen_off_bus", text=text)
        if found := _NOTICE_START.match(text, start):
            return self._extend_notice(pci_in(found), text)
        if found := _INIT_FAILED.match(text, start):
            event = Event("init_failed", pci=pci_in(found), text=text)
            if found["echo"]:
                return None if failed_init and failed_init.pci == event.pci else event
            self._failed_init = event
            return event
        if (found := _IDENTITY.match(text, start)) and (pci := pci_in(found)) and len(self.uuids) < _MAX_DEVICES:
            self.uuids[pci] = found["uuid"]
        return None

    def _continue_notice(self, text: str, start: int) -> Event | None:
        if self._notice and (_NOTICE_MIDDLE.match(text, start) or _NOTICE_END.match(text, start)):
            pci, so_far = self._notice
            return self._extend_notice(pci, f"{so_far[-MAX_TEXT:]} {text}")
        return None

    def _extend_notice(self, pci: str | None, text: str) -> Event | None:
        """Several notices start with the same words. Only the end tells a lost GPU from an unsupported one."""
        if "fallen off the bus" in text:
            self._notice = None
            return Event("fallen_off_bus", pci=pci, text=one_line(text, MAX_TEXT))
        self._notice = pci, text
        return None

    def _switch_message(self, text: str) -> Event | None:
        found = _SXID.match(text)
        if not found:
            return None
        pci, code = pci_in(found), int(found["code"])
        if found["detail"] and self._last_sxid.get(pci) == code:
            return None
        if len(self._last_sxid) >= _MAX_DEVICES:
            self._last_sxid.clear()
        self._last_sxid[pci] = code
        return Event("sxid", code=code, pci=pci, text=text)
