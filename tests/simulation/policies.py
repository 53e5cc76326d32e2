"""The policies that the simulated operators switch between. They are small, so that a step is quick."""

from functools import cache

from healthguard.model.signals import Registry
from healthguard.policy.compiler import compile_layers
from healthguard.policy.layers import read_layer

_EVENTS = """
  - {{name: {fatal}, xid: [79], severity: page, action: cordon, repair: [reboot, power-cycle]}}
  - {{name: {memory}, xid: [48], severity: page, action: evict, repair: [reboot]}}
"""
_SIGNALS = """
  - {name: remap-failed, when: remap_failed, clear: repair, severity: ticket, action: cordon}
  - {name: hot, when: temperature > 90, clear: 2m, severity: page, action: cordon}
  - {name: gpu-missing, when: missing, for: 3m, clear: 2m, severity: ticket, action: cordon}
"""
_USUAL = _EVENTS.format(fatal="fatal-xid", memory="bad-memory")
_TYPO = "  - {name: typo, when: temperature > 9, clear: 1m, severity: ticket, action: cordon}\n"
_FILES = {
    "usual": {"signals": _SIGNALS, "xids": _USUAL},
    "renamed": {"signals": _SIGNALS, "xids": _EVENTS.format(fatal="off-the-bus", memory="memory-error")},
    "no Xid file": {"signals": _SIGNALS},
    "no signal file": {"xids": _USUAL},
    "empty Xid file": {"signals": _SIGNALS, "xids": " []"},
    "bad rule": {"signals": _SIGNALS + _TYPO, "xids": _USUAL},
}


@cache
def policy(name):
    layers = [read_layer(f"version: 1\nrules:{rules}", file) for file, rules in _FILES[name].items()]
    compiled = compile_layers(layers, Registry())
    assert not compiled.errors, compiled.errors
    return compiled.policy
