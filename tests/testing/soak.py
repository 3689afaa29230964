"""Random programs against one device: `python -m tests.testing.soak [COUNT] [--first SEED]`."""

import argparse
import os
import random
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

from shardsim.testing.choices import Choices
from shardsim.testing.programs import random_program

SHARD = 250


def program(seed):
    return random_program(Choices(random.Random(seed).randrange))


def failure(one):
    """What the program raises and where, or None."""
    try:
        one.check()
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return type(error), place.filename, place.lineno, str(error)
    return None


def report(seed):
    if not (first := failure(program(seed))):
        return None
    small = program(seed).reduced(lambda one: (failure(one) or ())[:3] == first[:3])
    kind, file, line, message = failure(small)
    return f"# Seed {seed}: {kind.__name__} at {file}:{line}\n{small}\n{message}\n"


def run_shard(seeds):
    return len(seeds), list(filter(None, map(report, seeds)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=100_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    given = parser.parse_args()
    seeds = range(given.first, given.first + given.count)
    start, done, failed = time.monotonic(), 0, 0
    with ProcessPoolExecutor(given.jobs) as pool:
        shards = (seeds[i : i + SHARD] for i in range(0, len(seeds), SHARD))
        for count, reports in pool.map(run_shard, shards):
            done, failed = done + count, failed + len(reports)
            progress = f"{done:,} programs, {failed} failed, {time.monotonic() - start:.0f} s"
            print(*reports, progress, sep="\n", flush=True)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
