"""The only program that imports pyslurm. It answers each line of JSON on its input with one on its output.

It is a separate process because libslurm blocks, can exit, and changes how libraries load, and because pyslurm is
under the GPL. This file is run by its path, and imports nothing of healthguard's, so that it starts quickly.
"""

import importlib
import json
import os
import re
import subprocess
import sys
from typing import Any

_CLUSTER_VERSION = re.compile(r"^SLURM_VERSION\s*= *(\d+)\.(\d+)", re.MULTILINE)


def check(pyslurm: Any, scontrol: str) -> dict[str, Any]:
    """Compares the versions. It asks scontrol, as a pyslurm that was built for another release would misread Slurm."""
    built = pyslurm.slurm_api_version() if hasattr(pyslurm, "slurm_api_version") else pyslurm.__version__.split(".")
    shown = subprocess.run([scontrol, "show", "config"], stdin=subprocess.DEVNULL, capture_output=True)
    found = _CLUSTER_VERSION.search(shown.stdout.decode(errors="replace"))
    if found is None:
        return {"error": f"scontrol failed to tell Slurm's version: {shown.stderr.decode(errors='replace')}"}
    ours, theirs = (f"{int(version[0])}.{int(version[1]):02}" for version in (built, found.groups()))
    if ours != theirs:
        return {"unusable": f"pyslurm was built for Slurm {ours}, and the cluster runs {theirs}"}
    if not hasattr(pyslurm, "Nodes"):
        return {"unusable": "this pyslurm is too old to have pyslurm.Nodes"}
    return {"result": ours}


def read(pyslurm: Any, name: str | None) -> dict[str, Any]:
    """None stands for a node that pyslurm cannot describe, such as one whose text is not UTF-8."""
    nodes = pyslurm.Nodes.load().values() if name is None else [pyslurm.Node.load(name)]
    return {"result": {node.name: _described(node) for node in nodes}}


def write(pyslurm: Any, updates: dict[str, dict[str, Any]]) -> dict[str, Any]:
    errors = {}
    for name, fields in updates.items():
        try:
            pyslurm.Node(name).modify(pyslurm.Node(**fields))
        except pyslurm.RPCError as error:
            errors[name] = f"pyslurm failed: {error}"
    return {"result": errors}


def _described(node: Any) -> dict[str, Any] | None:
    try:
        return {
            "name": node.name,
            "state": node.state.split("+"),
            "weight": node.weight or 0,
            "gres": ",".join(f"{kind}:{count}" for kind, count in node.configured_gres.items()),
            "partitions": node.partitions,
            "features": node.available_features,
            "boot_time": node.boot_time or None,
            "reason": node.reason or "",
            "comment": node.comment or "",
            "extra": node.extra or "",
            # Not every release of pyslurm has these.
            "slurmd_started": getattr(node, "slurmd_start_time", None) or None,
            "instance_id": getattr(node, "instance_id", None) or "",
            "reservation": getattr(node, "reservation", None) or "",
        }
    except (AttributeError, TypeError, ValueError):
        return None


def main() -> None:
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # What libslurm prints must not be taken for a reply.
        try:
            pyslurm = importlib.import_module("pyslurm")
        except Exception as error:
            sys.stdin.readline()
            print(json.dumps({"unusable": f"pyslurm does not import: {error}"}), file=replies)
            return
        for line in sys.stdin:
            call, argument = json.loads(line)
            try:
                reply = _CALLS[call](pyslurm, argument)
            except getattr(pyslurm, "RPCError", ()) as error:
                reply = {"error": f"pyslurm failed: {error}"}
            except Exception as error:
                reply = {"unusable": f"pyslurm raised {error!r}"}
            print(json.dumps(reply), file=replies, flush=True)


_CALLS: dict[str, Any] = {"check": check, "read": read, "write": write}

if __name__ == "__main__":
    main()
