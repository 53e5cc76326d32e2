"""What the prolog and the epilog do once they have reason to ask the agent."""

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from healthguard.adapters.schedulers.slurm import own_drain
from healthguard.adapters.schedulers.slurm.nodes import SlurmNode, Transport
from healthguard.adapters.schedulers.slurm.notes import read_note
from healthguard.adapters.schedulers.slurm.scontrol import Scontrol
from healthguard.adapters.schedulers.slurm.views import owner_of
from healthguard.agent.gate import leftovers
from healthguard.agent.gate.wire import Answer, Leftover, Request
from healthguard.model.directive import BY_NODE
from healthguard.model.scheduling import Owner

SCONTROL_TIMEOUT = 5.0
USUAL_PLACES = "/usr/local/bin:/usr/bin:/bin:/opt/slurm/bin"
EPILOG_WAIT = 10.0
LOOK_EVERY = 0.25

Ask = Callable[[Request], Answer]


def scontrol(environment: Mapping[str, str], hint: str | None = None) -> Scontrol:
    """Slurm gives its hooks no PATH."""
    program = environment.get("HEALTHGUARD_SCONTROL") or hint or shutil.which("scontrol", path=USUAL_PLACES)
    return Scontrol(program or "scontrol", None, SCONTROL_TIMEOUT)


@contextmanager
def alone(folder: Path) -> Iterator[None]:
    """One hook at a time, so that none refuses a job on the strength of a drain that another is about to take back."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


async def keep_out(slurm: Transport, name: str, verdict: Answer, ask: Ask) -> bool:
    """Drains the node if it should be. Returns whether a job may be refused: only a drained node keeps its reason."""
    node = await own_drain.read_one(slurm, name)
    causes = [*verdict.ordered, *verdict.local]
    if owner_of(node) is not Owner.NOBODY:
        return "DRAIN" in node.state
    marked = _marked(node, verdict)
    if released := [cause.key for cause in causes if cause.shown or cause.key in marked]:
        ask(Request(released=released))
        causes = [cause for cause in causes if cause.key not in released]
    if not verdict.fresh:
        # A repaired node is about to be returned, and may have been since the directive came.
        causes = [cause for cause in causes if not cause.finding.repaired]
    if not causes:
        return False
    limit = None if any(cause in verdict.ordered for cause in causes) else verdict.max_out
    if not await own_drain.drain(slurm, own_drain.intent_for(name, verdict.cluster, verdict.boot_id, causes), limit):
        return False
    with suppress(OSError):  # The mark tells the same.
        ask(Request(drained=[cause.key for cause in causes]))
    return True


def _marked(node: SlurmNode, verdict: Answer) -> set[tuple[str, float]]:
    """The findings of a drain that has been lifted, as its mark is still on the node."""
    note = read_note(node)
    if note is None or note.mark is None or note.weight:
        return set()
    # The controller also marks a node under someone else's drain. While it answers, it knows better.
    ours = note.mark.boots[BY_NODE] == verdict.boot_id if BY_NODE in note.mark.boots else not verdict.fresh
    return {(finding.rule, finding.opened) for finding in note.mark.findings} if ours else set()


def left_behind(environment: Mapping[str, str], ask: Ask) -> list[Leftover]:
    """What the job has left on its GPUs after a short wait. A free GPU costs no wait."""
    job, uid = environment["SLURM_JOB_ID"], environment.get("SLURM_JOB_UID", "")
    indexes = {int(word) for word in environment.get("SLURM_JOB_GPUS", "").split(",") if word.isdecimal()}
    deadline = time.monotonic() + float(environment.get("HEALTHGUARD_EPILOG_WAIT") or EPILOG_WAIT)
    while True:
        found = leftovers.find(ask(Request("gpus")).gpus or [], job, int(uid) if uid.isdecimal() else None, indexes)
        if not found or time.monotonic() >= deadline:
            return found
        time.sleep(LOOK_EVERY)
