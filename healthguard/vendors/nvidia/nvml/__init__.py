"""NVIDIA GPUs. `probe` runs in the caller's process; `child` and what it imports run in one of their own."""
