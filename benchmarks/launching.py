"""Times short commands against a baseline."""

import os
import statistics
import time


def run_once(argv, environment):
    """The exit code, and the milliseconds from the launch to the exit."""
    words = [str(word) for word in argv]
    with open(os.devnull, "wb") as nowhere:
        silence = [(os.POSIX_SPAWN_DUP2, nowhere.fileno(), 1)]
        started = time.perf_counter()
        _, status = os.waitpid(os.posix_spawn(words[0], words, environment, file_actions=silence), 0)
        return os.waitstatus_to_exitcode(status), 1000 * (time.perf_counter() - started)


def medians(commands, rounds, environment):
    """Milliseconds for each pair of arguments and exit code. They take turns, so that other load hits all alike."""
    times = [[] for _ in commands]
    for _ in range(rounds + 1):
        for (argv, expected), taken in zip(commands, times, strict=True):
            code, took = run_once(argv, environment)
            assert code == expected, f"{argv} ended with {code}"
            taken.append(took)
    return [statistics.median(taken[1:]) for taken in times]
