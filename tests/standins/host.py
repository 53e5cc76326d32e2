"""A machine's sysfs, /proc and /dev in a folder, laid out as the kernel does."""

import os
import shutil

from healthguard.vendors.host import Host

H100, RTX, SWITCH = ("10de", "2330", "030200"), ("10de", "2684", "030000"), ("10de", "22a3", "068000")
MI300, MI210, AMD_GRAPHICS = ("1002", "74a1", "120000"), ("1002", "740f", "038000"), ("1002", "164e", "038000")
BMC = ("1a03", "2000", "030000")


class FakeHost(Host):
    """A host that booted a day ago. It is also the clock, which only `wait` moves."""

    def __init__(self, root):
        super().__init__(root)
        self.now = 0.0
        self.wait(86400)
        self.write("proc/sys/kernel/osrelease", "6.8.0-51-generic")
        self.run(2, "kthreadd", age=86400)

    def clock(self):
        return self.now

    def wait(self, seconds):
        self.now += seconds
        self.write("proc/uptime", f"{self.now:.2f} 1234.56")

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def fit(self, bus, kind, driver=None, **files):
        at = f"sys/bus/pci/devices/0000:{bus:02x}:00.0"
        shutil.rmtree(self.root / at, ignore_errors=True)
        ids = {name: f"0x{value}" for name, value in zip(("vendor", "device", "class"), kind, strict=True)}
        for name, text in ({"driver_override": "(null)"} | ids | files).items():
            self.write(f"{at}/{name}", text)
        if driver:
            (self.root / at / "driver").symlink_to(f"../../drivers/{driver}")
        if driver == "nvidia":
            self.write("sys/module/nvidia/version", "570.86.15")
            self.write(f"dev/nvidia{bus}")

    def run(self, pid, name, *arguments, age=0, state="S"):
        started = int((self.now - age) * os.sysconf("SC_CLK_TCK"))
        self.write(f"proc/{pid}/stat", f"{pid} ({name[:15]}) {state} {'0 ' * 18}{started} 0 0")
        (self.root / f"proc/{pid}/cmdline").write_text("".join(f"{word}\0" for word in (name, *arguments)))

    def end(self, pid):
        shutil.rmtree(self.root / f"proc/{pid}")

    def in_pod(self, host_pid=False):
        self.write("run/.containerenv")
        if not host_pid:
            self.end(2)
