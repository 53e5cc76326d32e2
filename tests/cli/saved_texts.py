"""Output of tools, of parallel shells and of nvidia-bug-report.sh, in their real shapes."""

RULE = "_" * 44 + "\n\n"
BANNER = "[    0.000000] Linux version 6.5.0-9-generic (build@host) (gcc 12.3.0) #9 SMP\n"
FAILED = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver. Make sure that it runs.\n"
ADDRESSES = ("0000:3b:00", "0000:5e:00", "0000:86:00", "0000:af:00")


def csv(errors=0):
    return f"index, temperature.gpu, ecc.errors.uncorrected.volatile.total\n0, 44, 0\n1, 47, {errors}\n"


def query(errors=0, gpus=4):
    text = "\n==============NVSMI LOG==============\n\nTimestamp : Fri Jan  2 12:00:09 2026\n"
    text += f"Driver Version : 550.54.15\n\nAttached GPUs : {gpus}\n"
    for index, pci in enumerate(ADDRESSES[:gpus]):
        text += (
            f"GPU 0000{pci.upper()}.0\n    Product Name : NVIDIA A100-SXM4-80GB\n"
            f"    GPU UUID : GPU-0000000{index}-aaaa-bbbb-cccc-000000000000\n"
            f"    ECC Errors\n        Volatile\n            DRAM Uncorrectable : {0 if index else errors}\n"
            "    Temperature\n        GPU Current Temp : 41 C\n    Processes : None\n\n"
        )
    return text


def links(inactive=0):
    text = ""
    for index in range(4):
        text += f"GPU {index}: NVIDIA A100-SXM4-80GB (UUID: GPU-0000000{index}-aaaa-bbbb-cccc-000000000000)\n"
        text += "".join(
            f"\t Link {n}: {'<inactive>' if index == 1 and n < inactive else '25 GB/s'}\n" for n in range(12)
        )
    return text


def ibstat(state="Active"):
    physical = "LinkUp" if state == "Active" else "Polling"
    return (
        f"CA 'mlx5_4'\n\tCA type: MT4123\n\tNumber of ports: 1\n\tPort 1:\n\t\tState: {state}\n"
        f"\t\tPhysical state: {physical}\n\t\tRate: 200\n\t\tLink layer: InfiniBand\n"
    )


def xid(code, prefix="[ 9000.100000]"):
    return f"{prefix} NVRM: Xid (PCI:{ADDRESSES[0]}): {code}, pid=31, name=train\n"


def syslog(time):
    return f"{time} gpu21 kernel:"


def labelled(host, text):
    return "".join(f"{host}: {line}\n" for line in text.splitlines())


def gathered(hosts, text, dashes=15):
    return f"{'-' * dashes}\n{hosts}\n{'-' * dashes}\n{text}"


def listed(path, text, time="2026-01-02 12:00:01"):
    return f"{RULE}*** {path}\n*** ls: -r--r--r-- 1 root root 0 {time}.120000000 +0100 {path}\n{text}\n"


def bug_report(
    *, dmesg=BANNER, logs=(), smi=None, nvlink=None, more="", host="gpu21", date="Fri Jan  2 12:00:00 CET 2026"
):
    """`logs` has the title and the lines of each log that the script searched."""
    return (
        f"{RULE}Start of NVIDIA bug report log file.  Please include this file.\n\n"
        f"Date: {date}\nuname: Linux {host} 6.5.0-9-generic #9 SMP x86_64 GNU/Linux\n\n"
        + listed("/var/log/nvidia-installer.log", "-> Kernel messages:\n" + xid(79) + FAILED)
        + f"{RULE}/usr/bin/lspci -nnDvvvxxxx\n\n00: 86 80 00 00\n10: 00 00 00 00\n"
        + f"{RULE}Scanning kernel log files for NVIDIA kernel messages:\n"
        + "".join(f"\n  {title}:\n{lines}" for title, lines in logs)
        + f"\n{RULE}dmesg:\n\n{dmesg}"
        + listed("/proc/version", BANNER.partition("] ")[2])
        + f"{RULE}/usr/bin/nvidia-smi --query\n\n{query() if smi is None else smi}\n"
        + "/usr/bin/nvidia-smi --query --unit\n\n\n==============NVSMI LOG==============\n\nAttached Units : 0\n\n"
        + (f"/usr/bin/nvidia-smi nvlink --status\n\n{nvlink}\n" if nvlink else "")
        + f'{RULE}base64 "nvidia-nvml-temp77.log"\n\nAAECAwQF\n\n{more}'
        + f"{RULE}End of NVIDIA bug report log file.\n"
    )
