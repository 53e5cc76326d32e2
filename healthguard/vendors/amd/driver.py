"""How AMD's GPUs and kernel module show in sysfs."""

from healthguard.vendors.probes import KernelDriver

DRIVER = KernelDriver(
    module="amdgpu",
    tool="amd-smi",
    pci_vendor="1002",
    # From the MI300 on, an Instinct GPU is a processing accelerator. The MI50, MI100 and MI200 share their class with
    # the graphics in a CPU, so they go by their device ids. A Radeon cannot be told from such graphics.
    compute_gpus=r"....:1200..|(66a[01]|738[8ce]|7390|740[8cf]|7410):03....",
    installers=("amdgpu-install",),
)
