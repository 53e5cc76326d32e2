"""`python -m healthguard.agent.gate prolog|epilog`. The scripts in slurm/ run it in the gate's folder.

They log whatever it prints.
"""

import asyncio
import os
import sys
from functools import partial
from pathlib import Path

from healthguard.adapters.schedulers.slurm.nodes import SlurmError
from healthguard.agent.gate import hooks, wire

REFUSE = 75
"""The exit status that refuses the job. Python itself never exits with it, so a crash refuses nothing."""


def main(hook: str) -> int:
    folder = Path()
    ask = partial(wire.ask, folder)
    try:
        left = hooks.left_behind(os.environ, ask) if hook == "epilog" else []
        if hook == "epilog" and not left:
            return 0
        verdict = ask(wire.Request("verdict", left=left))
        name = os.environ.get("SLURMD_NODENAME") or verdict.slurm_name
        if not (verdict.ordered or verdict.local):
            return _admit("the mode, the policy, the limit or a person keeps this node in")
        if not name or name != verdict.slurm_name:
            return _admit(f"Slurm calls this node '{name}', but the agent speaks for '{verdict.slurm_name}'")
        with hooks.alone(folder):
            refuse = asyncio.run(hooks.keep_out(hooks.scontrol(os.environ, verdict.scontrol), name, verdict, ask))
    except (OSError, ValueError, SlurmError) as error:
        return _admit(str(error))
    reason = [*verdict.ordered, *verdict.local][0].reason
    if not refuse:
        return _admit(f"the limit of {verdict.max_out} out is reached, or the node was returned, despite {reason}")
    print(f"{name} is drained: {reason}")
    return REFUSE


def _admit(why: str) -> int:
    print(f"letting jobs through: {why}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
