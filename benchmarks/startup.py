"""Time `search` and `classify` from start to exit, against `import sentence_transformers`. It needs the onnx extra.

It also checks that ONNX Runtime returns the hits of PyTorch.

    python benchmarks/startup.py DATA_DIRECTORY
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from intents import BASE_MODEL, read_dataset

QUERY_COUNT = 100
REPEAT_COUNT = 3


def run_command(command: list[str], directory: str, standard_input: str = "") -> tuple[float, str]:
    """Return the seconds and the output of a command. Its ONNX cache is in `directory`, and it downloads nothing."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    environment = {"HF_HOME": str(cache_home / "huggingface"), **os.environ, "XDG_CACHE_HOME": directory}
    start = time.perf_counter()
    output = subprocess.check_output(command, cwd=directory, env=environment, input=standard_input, text=True)
    return time.perf_counter() - start, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    train, test = read_dataset(parser.parse_args().data_directory, "banking77")
    program = str(Path(sys.executable).with_name("simcse-st"))
    search = [program, "search", "index"]
    classify = [program, "classify", BASE_MODEL, "My card is late.", "--examples", "labels.csv"]
    commands = {
        "import sentence_transformers": [sys.executable, "-c", "import sentence_transformers"],
        "search": [*search, "My card is late."],
        "search --backend torch": [*search, "My card is late.", "--backend", "torch"],
        "classify": classify,
        "classify --backend torch": [*classify, "--backend", "torch"],
    }
    with tempfile.TemporaryDirectory() as directory:
        train[["text"]][:1000].to_csv(Path(directory, "tickets.csv"), index=False)
        train[:100].to_csv(Path(directory, "labels.csv"), index=False)
        run_command([program, "index", BASE_MODEL, "tickets.csv", "--out", "index"], directory)
        print(f"first search, which converts the model: {run_command(commands['search'], directory)[0]:.1f} s")

        queries = "\n".join(" ".join(text.split()) for text in test.text[:QUERY_COUNT])
        rankings = []
        for backend in ("auto", "torch"):
            _, output = run_command([*search, "--json", "--backend", backend], directory, queries)
            rankings.append([[hit["id"] for hit in json.loads(line)] for line in output.splitlines()])
        print(f"queries with the same top 10: {sum(map(list.__eq__, *rankings))} of {QUERY_COUNT}")

        seconds = {name: [] for name in commands}
        for _ in range(REPEAT_COUNT):
            for name, command in commands.items():
                seconds[name].append(run_command(command, directory)[0])
    import_seconds = statistics.median(seconds["import sentence_transformers"])
    for name, samples in seconds.items():
        print(f"{name}: {statistics.median(samples):.2f} s, ratio {statistics.median(samples) / import_seconds:.2f}")


if __name__ == "__main__":
    main()
