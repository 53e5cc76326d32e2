"""Queries are read-only. They are found by inspection, so a new one needs at most a new entry in `arguments`."""

import inspect
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cached_property

import msgspec
import numpy as np

from healthguard.model.commands import Command
from healthguard.model.report import Event, Gpu, Job, MigSlice, Port, Process, Report
from healthguard.model.samples import JobReport
from healthguard.model.signals import Scope
from healthguard.policy.expressions import Read, inputs
from healthguard.policy.rules import Policy, Rule
from tests.core.operating import operate, racked
from tests.core.world import FATAL, HEALTHY, MINUTE, RULES, WORN, World

POLICY = f"""{RULES}
  - {{name: often, xid: [13], count: 3, within: 1h, severity: ticket}}
  - {{name: idle, when: "allocated and avg(util[2m]) < 0.01", for: 4m, severity: ticket}}
  - {{name: slow, scope: job, when: step_time > 5, for: 2m, severity: ticket}}
"""
JOB = Job("7", "vision", pod="train/worker-0")


def report(world, node, card="a", events=(), **signals):
    gpu = Gpu(f"GPU-{node}-{card}", 0, "0000:3b:00", "H100", card, HEALTHY | {"util": 0} | signals, [JOB])
    gpu.mig, gpu.processes, gpu.nvlink_peers = [MigSlice(1)], [Process(1)], ["nvswitch"]
    ports, versions = [Port("mlx5_0/1", {"up": 1})], {"driver": "580"}
    world.apply(Report(node, "boot", gpus=[gpu], ports=ports, versions=versions, events=list(events)))


def story(world):
    """Yields after each input and each step, so that queries also meet values that are still queued."""
    for minute in range(8):
        world.now += MINUTE
        report(world, "a1", "a" if minute < 5 else "b", [Event(code=FATAL, index=0)] * (minute == 1))
        report(world, "a2", events=[Event(code=13, index=0)] * (minute < 2), temperature=95, ecc_correctable=minute)
        report(world, "b1", events=[Event(code=WORN, index=0)] * (minute == 3))
        world.apply(JobReport("7", {}, ranks={"step_time": {"0": 6, "1": 9}}))
        yield
        world.settle()
        if minute == 2:
            operate(world, "silence", "b2", seconds=120)
            operate(world, "hold", "b3")
        yield


def arguments(world):
    """The values to try for each name of a parameter."""
    queries = world.core.queries
    keys = ["a1", "a2", "b1", "b3"]
    subjects = queries.subjects("a2")
    rules = [rule for rule in queries.policy.rules if rule.name in ("hot", "often", "idle", "slow")]
    temperature = queries.policy.registry.find(Scope.GPU, "temperature")
    return {
        "now": [world.now],
        "key": keys,
        "keys": [keys],
        "name": ["a1", "temperature", "hot"],
        "names": [{"7", "check.new"}],
        "job_id": ["7"],
        "uuids": [{"GPU-a1-a"}],
        "uuid": ["GPU-a1-a"],
        "time": [world.now],
        "scheduler": ["k8s"],
        "notifier": ["pager"],
        "command": [Command.RELEASE],
        "scope": list(Scope),
        "subject": subjects,
        "rule": rules,
        "finding": [one.finding for one in queries.findings("a1")],
        "facts": [queries.facts(subjects[0])],
        "signal": [temperature],
        "quantity": [Read(temperature), *inputs(queries.rule("idle").when)],
        "rows": [slice(0, 1)],
        "row": [0],
        "gpu": [subjects[1]],
        "since": [0.0],
        "finding_id": [one.finding.id for one in queries.findings("a1")],
        "condition": [queries.rule("hot").when],
        "value": [Read(temperature)],
        "wanted": [[("hot", Scope.GPU, Read(temperature))]],
        **{name: [9] for name in ("findings", "nodes_each", "timers_each")},
    }


def ask_everything(world):
    """The results of each query, by its name."""
    queries, values, results = world.core.queries, arguments(world), {}
    for group in (queries, queries.columns, queries.reports, queries.offline):
        for name, member in vars(type(group)).items():
            if name.startswith("_") or isinstance(member, cached_property):
                continue
            found = results[f"{type(group).__name__}.{name}"] = []
            if isinstance(member, property):
                found.append(getattr(group, name))
                continue
            parameters = inspect.signature(getattr(group, name)).parameters.values()
            needed = [one.name for one in parameters if one.default is one.empty]
            for chosen in itertools.product(*(values[one] for one in needed)):
                given = dict(zip(needed, chosen, strict=True))
                if name == "condition" and not (given["rule"].when and given["rule"].scope is given["subject"].scope):
                    continue
                if name in ("verdict", "value") and given["subject"].scope is not Scope.GPU:
                    continue
                result = getattr(group, name)(**given)
                found.append(list(result) if isinstance(result, Iterator) else result)
    return results


def parts(value):
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, msgspec.Struct):
        return list(msgspec.structs.astuple(value))
    return [getattr(value, one.name) for one in fields(value)] if is_dataclass(value) else []


def wreck(value, seen):
    """Changes all that can be changed. The policy is frozen, and is shared on purpose."""
    if isinstance(value, Policy | Rule | Enum) or id(value) in seen:
        return
    seen[id(value)] = value
    for part in parts(value):
        wreck(part, seen)
    if isinstance(value, dict | list | set):
        value.clear()
    elif isinstance(value, np.ndarray):
        value[...] = 1
    elif isinstance(value, msgspec.Struct):
        for field in value.__struct_fields__:
            with suppress(AttributeError):
                setattr(value, field, None)
    else:
        known = isinstance(value, str | int | float | tuple | frozenset | None)
        assert known or is_dataclass(value), f"{type(value)} is not a value"
        for field in () if known else fields(value):
            with suppress(AttributeError):
                setattr(value, field.name, None)


def state(value, seen):
    """All that can be reached from a value, in a form that can be compared."""
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.dtype == object else value.tobytes()
    if isinstance(value, str | bytes | int | float | Enum | Policy | Rule | None) or callable(value):
        return repr(value) if isinstance(value, float) else id(value) if isinstance(value, Policy | Rule) else value
    if id(value) in seen:
        return "seen"
    seen[id(value)] = value
    if isinstance(value, dict):
        return [(state(key, seen), state(one, seen)) for key, one in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        return [state(one, seen) for one in value]
    if isinstance(value, msgspec.Struct):
        return [state(one, seen) for one in parts(value)]
    names = [
        *getattr(value, "__dict__", ()),
        *(one for kind in type(value).__mro__ for one in vars(kind).get("__slots__", ())),
    ]
    return {name: state(getattr(value, name, None), seen) for name in names}


def new_world():
    cluster = racked()
    for name, node in cluster.nodes.items():
        node.uid = name
    return World(cluster, policy=POLICY)


def outcome(world):
    world.store.commit(world.core.step(world.now, final=True).changes)
    return world.store.records, world.store.findings, world.sent, world.writes


def test_asking_and_changing_the_answers_leaves_every_decision_as_it_was():
    asked, untouched = new_world(), new_world()
    for _ in zip(story(asked), story(untouched), strict=True):
        wreck(ask_everything(asked), {})
    assert outcome(asked) == outcome(untouched)
    assert asked.out and asked.sent


def test_asking_and_changing_the_answers_leaves_the_state_as_it_was():
    world = new_world()
    for _ in story(world):
        # The first round writes the queued values and fills the caches.
        answers = state(ask_everything(world), {})
        before = state(world.core, {})
        wreck(ask_everything(world), {})
        assert state(world.core, {}) == before
        assert state(ask_everything(world), {}) == answers
