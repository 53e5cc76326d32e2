"""Runs many seeds on all cores: `python -m tests.simulation`. See docs/simulation.md."""

import argparse
import multiprocessing
import sys
import time

from tests.simulation.search import report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, action="append", help="run only this seed; can be given several times")
    parser.add_argument("--failures", type=int, default=1, help="stop after this many failures")
    parser.add_argument("--workers", type=int, help="by default, one for each core")
    options = parser.parse_args()
    seeds, began, played, failures = options.seed, time.monotonic(), 0, 0
    with multiprocessing.Pool(options.workers) as pool:
        for text in pool.imap(report, seeds or range(options.first, options.first + options.seeds)):
            played += 1
            if text:
                failures += 1
                print(text, end="\n\n", flush=True)
                if failures >= options.failures and not seeds:
                    break
    print(f"{played:,} seeds in {time.monotonic() - began:.0f} s; {failures} failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
