"""Time the readers on a CSV file of a million rows, in this checkout and optionally in another.

python benchmarks/reading.py [--against DIRECTORY] [--rows N] [--repeats N]
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
# Each timing runs in its own process, so that it can import either checkout's package.
TIMING_PROGRAM = """
import json, sys, time
from simcse_st.data import readers
wall_start = time.perf_counter()
cpu_start = time.process_time()
info = getattr(readers, sys.argv[1])(sys.argv[2]).info
print(json.dumps([time.perf_counter() - wall_start, time.process_time() - cpu_start, info.sha256]))
"""


def write_input_files(directory: Path, row_count: int) -> dict[str, Path]:
    """Write and return each reader's input file. The texts are the bundled sentences, numbered to be distinct."""
    sentences = (REPOSITORY_ROOT / "simcse_st/data/sample/sentences.txt").read_text(encoding="utf-8").splitlines()
    choose_randomly = random.Random(0).choice
    tickets_path = directory / "tickets.csv"
    pairs_path = directory / "pairs.csv"
    with tickets_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "date", "text"])
        writer.writerows(
            (index, "2024-01-05", f"Order {index}, again: {choose_randomly(sentences)}") for index in range(row_count)
        )
    with pairs_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["anchor", "positive"])
        writer.writerows(
            (f"Order {index}, again: {choose_randomly(sentences)}", choose_randomly(sentences))
            for index in range(row_count)
        )
    return {"read_sentences": tickets_path, "read_documents": tickets_path, "read_pairs": pairs_path}


def time_reader(checkout: Path, reader: str, path: Path) -> tuple[float, float, str]:
    """Return the wall seconds, CPU seconds and content hash of one read."""
    command = [sys.executable, "-c", TIMING_PROGRAM, reader, str(path)]
    output = subprocess.check_output(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)})
    return tuple(json.loads(output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="a checkout of another version, to time on the same files")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3, help="the fastest of these is printed")
    options = parser.parse_args()
    checkouts = [REPOSITORY_ROOT, options.against.resolve()] if options.against else [REPOSITORY_ROOT]
    with tempfile.TemporaryDirectory() as directory:
        for reader, path in write_input_files(Path(directory), options.rows).items():
            timings: list[list[tuple[float, float, str]]] = [[] for _ in checkouts]
            for _ in range(options.repeats):
                for checkout, checkout_timings in zip(checkouts, timings, strict=True):
                    checkout_timings.append(time_reader(checkout, reader, path))
            wall_seconds, cpu_seconds, content_hash = min(timings[0])
            print(f"{reader}, {path.stat().st_size / 1e6:.0f} MB: {wall_seconds:.2f} s (CPU time {cpu_seconds:.2f} s)")
            if options.against:
                other_wall_seconds, other_cpu_seconds, other_hash = min(timings[1])
                print(
                    f"  against {other_wall_seconds:.2f} s (CPU time {other_cpu_seconds:.2f} s): "
                    f"{other_wall_seconds / wall_seconds:.1f} times as fast "
                    f"({other_cpu_seconds / cpu_seconds:.1f} by CPU time), "
                    f"with {'the same' if other_hash == content_hash else 'DIFFERENT'} rows"
                )


if __name__ == "__main__":
    main()
