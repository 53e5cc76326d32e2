"""Reads NVIDIA GPUs through NVML.

`probe`, `process` and `known_gpus` run in the caller's process. `child` and what it imports run in a child process.
"""
