"""Intents, Node JSON and an observer for the Kubernetes tests."""

import asyncio
import json

from healthguard.adapters.schedulers.kubernetes.api import decode
from healthguard.adapters.schedulers.kubernetes.nodes import read_node
from healthguard.adapters.schedulers.kubernetes.objects import NodeObject
from healthguard.model.findings import Action, Severity, State
from healthguard.model.scheduling import MARK_VERSION, Intent, Mark, MarkedFinding
from healthguard.model.signals import Scope

KEY = "healthguard/unhealthy"
RECORD = "healthguard/record"
REASON = "Xid 79 on GPU 3"


def intent(action, node="gpu1", rule="fatal-xid", **changes):
    action = Action(action)
    if action is Action.NONE:
        return Intent(node=node, action=action, **changes)
    finding = MarkedFinding(rule, Scope.GPU, "GPU-a1", Severity.PAGE, action, 1000.5, boot_id="boot-1")
    state = State.UNHEALTHY if action.out else State.DEGRADED
    defaults = {"reason": REASON, "mark": Mark(MARK_VERSION, "train", (finding,)), "state": state}
    return Intent(node=node, action=action, rule=rule, **(defaults | changes))


def node_json(name="gpu1", version=1, spec=None, status=None, **metadata):
    metadata = {"name": name, "uid": "uid-1", "resourceVersion": str(version), **metadata}
    return {"metadata": metadata, "spec": spec or {}, "status": status or {}}


def parsed(document):
    return decode(json.dumps(document).encode(), NodeObject)


def read(document, key=KEY):
    return read_node(parsed(document), key)


def merged(document, patch):
    """Applies a JSON merge patch."""
    if not isinstance(patch, dict):
        return patch
    result = dict(document or {})
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        else:
            result[name] = merged(result.get(name), value)
    return result


class Recorder:
    def __init__(self):
        self.views = {}
        self.calls = []

    def synced(self, views):
        self.views = {view.name: view for view in views}
        self.calls.append(("synced", sorted(self.views)))

    def changed(self, view):
        self.views[view.name] = view
        self.calls.append(("changed", view))

    def removed(self, name):
        del self.views[name]
        self.calls.append(("removed", name))

    def failed(self, cause):
        self.calls.append(("failed", cause))

    def heard(self, kind):
        return [value for called, value in self.calls if called == kind]


async def until(check):
    """Returns the first true result of `check`, while the event loop runs."""
    async with asyncio.timeout(60):
        while not (result := check()):
            await asyncio.sleep(0.01)
    return result
