"""Coverage-guided fuzzing of our parsers: `make fuzz`, or `python -m tests.fuzz [--seconds N] [TARGET...]`.

One target runs at a time. A finding is an error that is not the parser's way to refuse, or an input that takes over
SLOW seconds of CPU. Mutants are short, so now and then a piece of one is repeated, to show what is not linear.
"""

import argparse
import json
import os
import resource
import signal
import sys
import time
import traceback
import zlib
from pathlib import Path

import atheris

SLOW = 1.0
PUMPED = 60_000
PUMP_ONE_IN = 25
MEMORY = 3 * 2**30


class Slow(BaseException):
    pass


def _too_slow(*_):
    raise Slow


def pumped(data):
    """The input with a few of its bytes repeated, or None. The input alone decides, so that runs can be repeated."""
    dice = zlib.crc32(data)
    if not data or dice % PUMP_ONE_IN:
        return None
    start, length = (dice >> 8) % len(data), (1, 1, 2, 3, 5, 14, 30, 80)[dice >> 29]
    return data[:start] + data[start : start + length] * (PUMPED // length) + data[start:]


def fuzz(name, target, seconds, folder):
    """It ends the process, as libFuzzer never returns."""
    corpus = folder / "corpus" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    found, runs = {}, 0

    def attempt(data):
        nonlocal runs
        runs += 1
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, SLOW)
            target(data)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except (Exception, Slow) as error:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            frames = traceback.extract_tb(error.__traceback__)
            last = next((one for one in reversed(frames) if "/healthguard/" in one.filename), frames[-1])
            key = f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
            if key not in found:
                found[key] = str(error)[:100]
                (folder / f"{name}-{key}").write_bytes(data)

    def one_input(data):
        attempt(data)
        if long := pumped(data):
            attempt(long)
        if time.process_time() > seconds:
            print(json.dumps({"target": name, "runs": runs, "cpu": round(time.process_time()), "found": found}))
            sys.stdout.flush()
            os._exit(bool(found))

    signal.signal(signal.SIGVTALRM, _too_slow)
    with (folder / f"{name}.log").open("w") as log:
        os.dup2(log.fileno(), 2)
    atheris.Setup(["fuzz", str(corpus), "-max_len=2048", "-timeout=1200", f"-artifact_prefix={folder}/"], one_input)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--seconds", type=float, default=30, help="of CPU for each target")
    parser.add_argument("--folder", type=Path, default=Path(".fuzz"), help="for the corpus and the findings")
    options = parser.parse_args()
    os.nice(19)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with atheris.instrument_imports(include=["healthguard"]):
        from tests.fuzz.targets import TARGETS
    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"no target is called {min(unknown)}; there are {', '.join(TARGETS)}")
    failed = False
    for name in options.targets or TARGETS:
        if not (child := os.fork()):
            fuzz(name, TARGETS[name], options.seconds, options.folder)
        failed |= os.waitpid(child, 0)[1] != 0
    return failed


if __name__ == "__main__":
    sys.exit(main())
