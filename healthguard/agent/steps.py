"""Turns a configured step into the commands to run, and a command's end into a verdict.

A task's GPUs only choose among those read on this machine. None of a task's text gets into a command.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from healthguard.agent.commands import KEPT, Ended
from healthguard.agent.settings import Step
from healthguard.model.repairs import RESET, Purpose, Task
from healthguard.model.report import Gpu
from healthguard.model.text import one_line
from healthguard.vendors.nvidia.dcgmi import Verdict, judge_diagnostic

PLACEHOLDER = re.compile(r"\{(gpu|pci|index)\}")
_MAX_JSON = 2**20


class Refusal(Exception):
    """Why a task is not run."""


class Call(NamedTuple):
    command: list[str]
    env: dict[str, str]
    gpu: str | None = None


def plan(step: Step, task: Task, present: Sequence[Gpu], known: Sequence[Gpu]) -> list[Call]:
    """`present` is a fresh reading, and `known` what earlier ones have shown. Raises Refusal."""
    wanted = {name for word in step.command for name in PLACEHOLDER.findall(word)}
    reset = task.purpose is Purpose.REPAIR and task.name == RESET
    chosen = list(present) if task.purpose is Purpose.CHECK and not task.gpus else []
    for name in task.gpus:
        gpu = next((gpu for gpu in (*present, *known) if name in (gpu.uuid, gpu.pci)), None)
        if gpu is None and (wanted or reset):
            raise Refusal(f"the agent has read no GPU '{one_line(name, 100)}' on this machine")
        if gpu and gpu not in chosen:
            chosen.append(gpu)
    # A command that names no GPU may reset them all.
    for gpu in (chosen if wanted else present) if reset else ():
        if gpu.processes or gpu.signals.get("processes"):
            pids = ", ".join(f"{one.pid} {one.name or ''}".strip() for one in gpu.processes or ())
            raise Refusal(f"{_facts(gpu)['gpu']} still has processes{pids and ': '}{pids}")
    if not wanted:
        return [Call(step.command, _environment(chosen))]
    if not chosen:
        raise Refusal("its command is for one GPU at a time, and there is none to run it for")
    return [_call_for(gpu, step, wanted) for gpu in chosen]


def _facts(gpu: Gpu) -> dict[str, str]:
    return {
        "gpu": gpu.uuid or gpu.pci or "",
        "pci": gpu.pci or "",
        "index": str("" if gpu.index is None else gpu.index),
    }


def _environment(gpus: Sequence[Gpu]) -> dict[str, str]:
    facts = [_facts(gpu) for gpu in gpus]
    own = {f"HEALTHGUARD_{key.upper()}": ",".join(one[key] for one in facts) for key in ("gpu", "pci", "index")}
    return os.environ | own


def _call_for(gpu: Gpu, step: Step, wanted: set[str]) -> Call:
    facts = _facts(gpu)
    if missing := sorted(name for name in wanted if not facts[name]):
        raise Refusal(f"the {{{missing[0]}}} of {facts['gpu'] or 'a GPU'} cannot be read")
    command = [PLACEHOLDER.sub(lambda found: facts[found[1]], word) for word in step.command]
    return Call(command, _environment([gpu]), facts["gpu"])


def output_wanted(step: Step) -> slice:
    return slice(_MAX_JSON) if step.format == "dcgmi" else slice(-KEPT, None)


def judge(step: Step, ended: Ended) -> Verdict:
    if step.format == "dcgmi" and not ended.cause:
        verdict = judge_diagnostic(ended.out.strip() or ended.err)
        return (
            Verdict(False, f"exit code {ended.how}, though {verdict.note}")
            if verdict.ok and ended.how != "0"
            else verdict
        )
    if ended.how == "0":
        return Verdict(True, _last_lines(ended.out, 1))
    said = "; ".join(filter(None, (_last_lines(ended.err, 3), _last_lines(ended.out, 3))))
    return Verdict(False, f"{ended.cause or f'exit code {ended.how}'}{said and ': '}{said}")


def _last_lines(output: str, count: int) -> str:
    lines = [line for line in output[-KEPT:].split("\n") if one_line(line)]
    return " ".join(one_line(line, 200) for line in lines[-count:])
