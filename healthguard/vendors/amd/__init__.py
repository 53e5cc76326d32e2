"""AMD GPUs. `vendor.Amd` is the way in."""
