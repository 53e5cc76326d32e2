"""The policies that the simulated operators switch between. They are small, so that a step is quick."""

from functools import cache

from healthguard.policy.compiler import parse_policy

_EVENTS = """
  - {{name: {fatal}, xid: [79], severity: page, action: cordon, repair: [reboot, power-cycle]}}
  - {{name: {memory}, xid: [48], severity: page, action: evict, repair: [reboot]}}
"""
_SIGNALS = """
  - {name: remap-failed, when: remap_failed, clear: repair, severity: ticket, action: cordon}
  - {name: hot, when: temperature > 90, clear: 2m, severity: page, action: cordon}
  - {name: gpu-missing, when: missing, for: 3m, clear: 2m, severity: ticket, action: cordon}
"""
_USUAL = _EVENTS.format(fatal="fatal-xid", memory="bad-memory") + _SIGNALS
_RULES = {
    "usual": _USUAL,
    "renamed": _EVENTS.format(fatal="off-the-bus", memory="memory-error") + _SIGNALS,
    "one file away": _SIGNALS,
    "bad rule": _USUAL + "  - {name: typo, when: temperature > 9, clear: 1m, severity: ticket, action: cordon}\n",
}


@cache
def policy(name):
    return parse_policy(f"version: 1\nrules:{_RULES[name]}")
