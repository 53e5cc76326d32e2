"""Slurm as a scheduler.

`nodes`, `notes`, `views`, `updates`, `listing` and `commands` do no I/O and load neither pydantic nor asyncio, so
that a program on a compute node can use them. This file imports nothing for the same reason.
"""
