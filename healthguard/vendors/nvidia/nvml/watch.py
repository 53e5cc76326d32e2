"""When to listen for NVML's Xid events. Listening holds the GPUs open, so it stops whenever a reset may be due."""

from healthguard.model.events import EventClass
from healthguard.model.report import Event, Gpu
from healthguard.vendors.nvidia.faults import xid_meaning

_WANTS_REPAIR = ("lost", "reset_required", "remap_pending")


class Watch:
    def __init__(self) -> None:
        self._emptied: dict[str | None, bool] = {}
        """The GPUs that have had a fatal Xid, and whether each has been without processes since."""

    def may_go_on(self, xid: Event) -> bool:
        if xid_meaning(xid).event_class is EventClass.FATAL:
            self._emptied[xid.uuid] = False
        return not self._emptied

    def wanted(self, gpus: list[Gpu]) -> bool:
        """NVML shows no trace of a reset. A GPU that was emptied and has work again is taken to be past it."""
        processes = {gpu.uuid: gpu.signals.get("processes") for gpu in gpus}
        for uuid, emptied in list(self._emptied.items()):
            if uuid not in processes or (emptied and processes[uuid]):
                del self._emptied[uuid]
            elif processes[uuid] == 0:
                self._emptied[uuid] = True
        return not self._emptied and not any(gpu.signals.get(name) for gpu in gpus for name in _WANTS_REPAIR)
