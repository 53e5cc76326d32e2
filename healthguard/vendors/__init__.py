"""The GPU vendors: one folder for each, and the helpers that they share.

To add a vendor, write a subclass of `base.Vendor` in a new folder and add it to `registry.VENDORS`.
The `__init__` files here import nothing, because the NVML child process must load only the standard library and pynvml.
"""
