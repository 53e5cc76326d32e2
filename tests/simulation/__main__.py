"""Runs many seeds on all cores: `python -m tests.simulation`. See docs/simulation.md."""

import argparse
import multiprocessing
import sys
import time
from functools import partial

from tests.simulation.old_faults import OLD_FAULTS, put_back
from tests.simulation.search import play, report
from tests.simulation.story import story_of


def _run_seeds(pool, seeds, max_failures):
    began, played, failures = time.monotonic(), 0, 0
    for text in pool.imap(report, seeds):
        played += 1
        if text:
            failures += 1
            print(text, end="\n\n", flush=True)
            if failures >= max_failures:
                break
    print(f"{played:,} seeds in {time.monotonic() - began:.0f} s; {failures} failed")
    return failures == 0


def _search(seeds, name):
    for seed in seeds:
        with put_back(name):
            failure = play(story_of(seed))
        if failure and not play(story_of(seed)):
            return f"seed {seed}, {failure.text}"
    return None


def _search_old_faults(pool, seeds):
    results = []
    for name, result in zip(OLD_FAULTS, pool.imap(partial(_search, seeds), OLD_FAULTS), strict=True):
        print(f"{name}: {result or 'NOT FOUND'}", flush=True)
        results.append(result)
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, action="append", help="run only this seed; can be given several times")
    parser.add_argument("--failures", type=int, default=10, help="stop after this many failures")
    parser.add_argument("--workers", type=int, help="by default, one for each core")
    parser.add_argument("--old-faults", action="store_true", help="take out each fix in turn, and search for its fault")
    options = parser.parse_args()
    seeds = options.seed or range(options.first, options.first + options.seeds)
    with multiprocessing.Pool(options.workers) as pool:
        passed = _search_old_faults(pool, seeds) if options.old_faults else _run_seeds(pool, seeds, options.failures)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
