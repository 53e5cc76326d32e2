"""NVIDIA GPUs. `vendor.Nvidia` is the way in."""
