"""How long 100,000 samples take to load and summarize: python benchmarks/many_samples.py RESULTS

The samples are copies of those in a real results file, spread over 30 participants.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from nbhelpers.compare import results, statistics, tables


def main(real_results):
    real, draw = results.read(Path(real_results)), random.Random(0)
    copies = [
        draw.choice(real) | results.new_sample(participant=f"seat {n % 30}") for n in range(100_000)
    ]
    with tempfile.TemporaryDirectory() as folder:
        results.append(Path(folder, results.FILE_NAME), copies)
        start = time.monotonic()
        samples = results.load(Path(folder))
        loaded = time.monotonic()
        board = tables.leaderboard(statistics.summarize(samples))
    print(f"Loading: {loaded - start:.1f} s")
    print(f"Summarizing into {len(board)} rows: {time.monotonic() - loaded:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
