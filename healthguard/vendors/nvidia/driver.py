"""How NVIDIA's GPUs and kernel module show in sysfs."""

from healthguard.vendors.probes import KernelDriver

DRIVER = KernelDriver(
    module="nvidia",
    tool="NVML",
    pci_vendor="10de",
    # A 3D controller has no display. NVSwitches and the bridges of a Grace CPU have other classes.
    compute_gpus=r"....:0302..",
    display_gpus=r"....:0300..",
    device_files="dev/nvidia[0-9]*",
    container_root="run/nvidia/driver/usr",
    installers=("nvidia-installer", "nvidia-driver", "driver-manager", "cos-gpu-installer", "ubuntu-drivers"),
)
