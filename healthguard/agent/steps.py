"""Turns a configured step into the commands to run, and the result of a command into the result of the step.

The GPUs that a task names only select among the GPUs that were read on this machine. No text from the controller ever
gets into a command.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from healthguard.agent.commands import KEPT_BYTES, ProcessResult
from healthguard.agent.settings import StepOptions
from healthguard.model.repairs import RESET, Purpose, StepResult, Task
from healthguard.model.report import Gpu
from healthguard.model.text import one_line
from healthguard.vendors.ignored import IGNORED
from healthguard.vendors.nvidia.dcgmi import judge_diagnostic

PLACEHOLDER = re.compile(r"\{(gpu|pci|index)\}")
_MAX_JSON = 2**20


class TaskRefused(Exception):
    """The task is not run. The text says why."""


class StepCommand(NamedTuple):
    command: list[str]
    env: dict[str, str]
    gpu: str | None = None


def plan(step: StepOptions, task: Task, present: Sequence[Gpu], known: Sequence[Gpu]) -> list[StepCommand]:
    """`present` holds the GPUs of a fresh reading, and `known` those of all earlier readings. Raises TaskRefused."""
    wanted = {name for word in step.command for name in PLACEHOLDER.findall(word)}
    reset = task.purpose is Purpose.REPAIR and task.name == RESET
    for_all = task.purpose is Purpose.CHECK and not task.gpus
    chosen = [gpu for gpu in present if for_all and not gpu.signals.get(IGNORED)]
    for name in task.gpus:
        gpu = next((gpu for gpu in (*present, *known) if name in (gpu.uuid, gpu.pci)), None)
        if gpu is None and (wanted or reset):
            raise TaskRefused(f"the agent has read no GPU '{one_line(name, 100)}' on this machine")
        if gpu and gpu.signals.get(IGNORED) and (wanted or reset):
            raise TaskRefused(f"the agent is told to leave the GPU '{one_line(name, 100)}' alone")
        if gpu and gpu not in chosen:
            chosen.append(gpu)
    # A command that names no GPU may reset them all.
    for gpu in (chosen if wanted else present) if reset else ():
        if gpu.processes or gpu.signals.get("processes"):
            pids = ", ".join(f"{one.pid} {one.name or ''}".strip() for one in gpu.processes or ())
            raise TaskRefused(f"{_placeholders(gpu)['gpu']} still has processes{pids and ': '}{pids}")
    if not wanted:
        return [StepCommand(step.command, _environment(chosen))]
    if not chosen:
        raise TaskRefused("its command is for one GPU at a time, and there is none to run it for")
    return [_command_for(gpu, step, wanted) for gpu in chosen]


def _placeholders(gpu: Gpu) -> dict[str, str]:
    return {
        "gpu": gpu.uuid or gpu.pci or "",
        "pci": gpu.pci or "",
        "index": str("" if gpu.index is None else gpu.index),
    }


def _environment(gpus: Sequence[Gpu]) -> dict[str, str]:
    facts = [_placeholders(gpu) for gpu in gpus]
    own = {f"HEALTHGUARD_{key.upper()}": ",".join(one[key] for one in facts) for key in ("gpu", "pci", "index")}
    return os.environ | own


def _command_for(gpu: Gpu, step: StepOptions, wanted: set[str]) -> StepCommand:
    facts = _placeholders(gpu)
    if missing := sorted(name for name in wanted if not facts[name]):
        raise TaskRefused(f"the {{{missing[0]}}} of {facts['gpu'] or 'a GPU'} cannot be read")
    command = [PLACEHOLDER.sub(lambda found: facts[found[1]], word) for word in step.command]
    return StepCommand(command, _environment([gpu]), facts["gpu"])


def output_wanted(step: StepOptions) -> slice:
    return slice(_MAX_JSON) if step.format == "dcgmi" else slice(-KEPT_BYTES, None)


def judge(step: StepOptions, result: ProcessResult) -> StepResult:
    if step.format == "dcgmi" and not result.error:
        diagnostic = judge_diagnostic(result.stdout.strip() or result.stderr)
        if diagnostic.ok and result.status != "0":
            return StepResult(False, f"exit code {result.status}, though {diagnostic.note}")
        return diagnostic
    if result.status == "0":
        return StepResult(True, _last_lines(result.stdout, 1))
    output = "; ".join(filter(None, (_last_lines(result.stderr, 3), _last_lines(result.stdout, 3))))
    return StepResult(False, f"{result.error or f'exit code {result.status}'}{output and ': '}{output}")


def _last_lines(output: str, count: int) -> str:
    lines = [line for line in output[-KEPT_BYTES:].split("\n") if one_line(line)]
    return " ".join(one_line(line, 200) for line in lines[-count:])
