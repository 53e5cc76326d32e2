"""The Slurm gate: the agent's side (`gate.Gate`), and the programs behind the hooks in slurm/."""
