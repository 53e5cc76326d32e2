"""Writes scrapes for the tests."""

from healthguard.adapters.formats.exporters import parse_scrape

UUID = "7d20c4b1-55aa-4c0e-9f31-0a1b2c3d4e5f"


def line(name, value, /, time="", **labels):
    text = ",".join(f'{label}="{value}"' for label, value in labels.items() if value is not None)
    return f"{name}{{{text}}} {value} {time}".rstrip() + "\n"


def dcgm(name, value, gpu=0, **labels):
    name = name if name.startswith("DCGM_") else f"DCGM_FI_DEV_{name}"
    return line(name, value, **{"gpu": gpu, "UUID": f"GPU-{gpu}a", "Hostname": "gpu7", **labels})


def amd(name, value, gpu=0, **labels):
    return line(name, value, **{"gpu_id": gpu, "serial_number": "77", "hostname": "gpu7", **labels})


def smi(metric, value, uuid=UUID, **labels):
    return line(f"nvidia_smi_{metric}", value, uuid=uuid, **labels)


def reports(*lines, extra=None):
    return parse_scrape("".join(lines), "given", "saved.prom", extra or {})


def gpus(*lines, extra=None):
    (report,) = reports(*lines, extra=extra)
    return report.gpus


def gpu(*lines, extra=None):
    (only,) = gpus(*lines, extra=extra)
    return only
