"""Slurm as a scheduler.

The modules `nodes`, `notes`, `views`, `updates`, `listing` and `commands` do no I/O and load neither pydantic nor
asyncio, so that the hooks on a compute node start quickly. This file imports nothing for the same reason.
"""
