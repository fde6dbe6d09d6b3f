"""Verify the fast path on a GPU: the CUDA tests, the benchmarks, a profile, and each text recipe at full length.

make gpu-check
python benchmarks/gpu_check.py --stages tests step --base-model bert/ --snli snli.jsonl --dev dev.tsv --test test.tsv

Each stage writes OUT/STAGE.md as it ends, and OUT/report.md concatenates those files. A stage that fails is reported
with its error, and the others still run.
"""

import io
import multiprocessing
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import encoding
import matrix
import phases
import step
import torch
import tyro
from tabulate import tabulate
from timing import HAS_CUDA, StopTraining, train_with_step_hook

import simcse_st
from simcse_st.cli.console import silence_library_logs
from simcse_st.pipeline.provenance import describe_hardware, get_library_versions
from simcse_st.recipes import SNLI, STSB

# STS-B validation and test, as (mean, standard deviation) over three seeds. They are from the prototype, not from
# this code: bert-base-uncased in fp16 on an H100, with 144,180 SNLI sentences (29,793 pairs) or 150,000 of Wikipedia.
REFERENCE_SCORES = {
    "snli-unsup": ((76.52, 0.29), (68.41, 0.33)),
    "snli-robust": ((82.88, 0.28), (77.48, 0.63)),
    "snli-prompt": ((83.41, 0.17), (79.24, 0.15)),
    "snli-distil": ((84.12, 0.09), (79.75, 0.30)),
    "snli-sup": ((83.02, 0.20), (79.07, 0.56)),
    "snli-sup-robust": ((84.77, 0.08), (81.26, 0.06)),
    "snli-sbert": None,
    "wiki-robust": ((80.91, 0.31), (77.39, 0.37)),
    "wiki-prompt": ((84.19, 0.29), (81.24, 0.27)),
}
OTHER_RECIPES = ("robust", "prompt", "sup", "sup-robust")
PROFILE_ROW_COUNT = 30
TESTS_DIRECTORY = Path(__file__).parents[1] / "tests"


@dataclass(frozen=True)
class GpuCheckOptions:
    """The options of a GPU check. With local paths for the model and the data, nothing is downloaded."""

    stages: tuple[str, ...] = ()
    """Any of tests, step, matrix, encoding, profile, phases, snli-RECIPE, wiki-robust and wiki-prompt, or else all."""
    out: Path = Path("runs/gpu-check")
    base_model: str = "google-bert/bert-base-uncased"
    snli: str = SNLI
    wiki: str = "sentence-transformers/wiki1m-for-simcse"
    dev: str = STSB
    test: str = STSB
    tests: tuple[Path, ...] = tuple(
        TESTS_DIRECTORY / name for name in ("kernels", "training/test_stock_losses.py", "training/test_cuda.py")
    )
    """The paths that the tests stage passes to pytest."""
    toy: bool = False
    """Run every stage for a few small steps, in this process. This tests the script itself, and needs no GPU."""

    @property
    def size_settings(self) -> dict[str, Any]:
        return {"batch_size": 4, "max_steps": 2} if self.toy else {}


def run_tests(options: GpuCheckOptions) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rs", *map(str, options.tests)]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"```\n{process.stdout[-20_000:]}```")
    process.check_returncode()


def time_step(options: GpuCheckOptions) -> None:
    toy_settings: dict[str, Any] = {"batch_size": 4, "warmup": 1, "steps": 1}
    size_settings = toy_settings if options.toy else {"recipes": OTHER_RECIPES}
    step.main(options.snli, options.base_model, compiled=True, **size_settings)


def time_matrix(options: GpuCheckOptions) -> None:
    toy_settings: dict[str, Any] = {
        "models": ("minilm",),
        "workloads": ("passages",),
        "losses": ("cached",),
        "steps": 1,
    }
    size_settings = toy_settings if options.toy else {}
    matrix.main(matrix.MatrixOptions(options.snli, options.base_model, toy=options.toy, **size_settings))


def time_phases(options: GpuCheckOptions) -> None:
    size_settings: dict[str, Any] = {"max_steps": 2, "imports": False} if options.toy else {}
    phases.main(options.snli, options.dev, options.test, options.base_model, **size_settings)


def time_encoding(options: GpuCheckOptions) -> None:
    size_settings: dict[str, Any] = {"sentences": 4, "rounds": 1} if options.toy else {}
    encoding.main(options.snli, options.base_model, **size_settings)


def profile_step(options: GpuCheckOptions) -> None:
    profiler = torch.profiler.profile()
    profiled_step = 1 if options.toy else 150

    def toggle_profiler(step_index: int) -> None:
        if HAS_CUDA and step_index >= profiled_step:
            torch.cuda.synchronize()
        if step_index == profiled_step:
            profiler.start()
        elif step_index > profiled_step:
            profiler.stop()
            raise StopTraining

    settings = options.size_settings | {"max_steps": profiled_step + 2}
    train_with_step_hook("unsup", toggle_profiler, train=options.snli, base_model=options.base_model, **settings)
    sort_key = "self_device_time_total" if HAS_CUDA else "self_cpu_time_total"
    print(f"```\n{profiler.key_averages().table(sort_by=sort_key, row_limit=PROFILE_ROW_COUNT)}```")


def train_recipe(stage: str, options: GpuCheckOptions) -> None:
    corpus, _, recipe = stage.partition("-")
    sources = {
        "train": getattr(options, corpus),
        "dev": options.dev,
        "test": options.test,
        "base_model": options.base_model,
    }
    teacher_settings = {"teacher_count": 1} if options.toy and recipe == "distil" else {}
    with tempfile.TemporaryDirectory() as run_directory:
        run = simcse_st.train(recipe, **sources | options.size_settings | teacher_settings, out=run_directory).run
    scores = [["this run", f"{run.dev_spearman:.2f}", f"{run.test_spearman:.2f}"]]
    if reference := REFERENCE_SCORES[stage]:
        scores.append(["the prototype", *(f"{mean:.2f} ± {std:.2f}" for mean, std in reference)])
    print(tabulate(scores, ["Spearman", "validation", "test"], "pipe", disable_numparse=True))
    geometry = run.dev.trained.values
    print(f"\nValidation alignment is {geometry['alignment']:.4f} and uniformity {geometry['uniformity']:.4f}.")
    print(
        f"{run.steps} steps over {run.train_rows} rows took {run.train_seconds:.1f} s on the {run.code_path} path in "
        f"{run.precision}. Step {run.best_step} was the best, and {run.skipped_steps} were skipped."
    )
    if HAS_CUDA and run.code_path_notes:
        raise RuntimeError(f"the run fell back from the fastest code path: {run.code_path_notes}")


STAGES: dict[str, Callable[[GpuCheckOptions], None]] = {
    "tests": run_tests,
    "step": time_step,
    "matrix": time_matrix,
    "encoding": time_encoding,
    "profile": profile_step,
    "phases": time_phases,
} | {stage: partial(train_recipe, stage) for stage in REFERENCE_SCORES}


def run_stage(name: str, options: GpuCheckOptions) -> tuple[bool, str]:
    """Run one stage, and return whether it passed and its standard output."""
    silence_library_logs()
    captured_output = io.StringIO()
    with redirect_stdout(captured_output):
        try:
            STAGES[name](options)
        except Exception:
            return False, f"{captured_output.getvalue()}\n```\n{traceback.format_exc()}```\n"
    return True, captured_output.getvalue()


def run_stage_in_subprocess(name: str, options: GpuCheckOptions) -> tuple[bool, str]:
    """Call `run_stage` in a new process, because a CUDA error leaves a process's CUDA context unusable."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        try:
            return executor.submit(run_stage, name, options).result()
        except BrokenProcessPool:
            return False, "The stage's process terminated abruptly.\n"


def write_report(output_directory: Path) -> None:
    """Concatenate the stage files in `output_directory`, including those of earlier invocations, into report.md."""
    stage_paths = [output_directory / f"{stage}.md" for stage in STAGES]
    sections = [path.read_text(encoding="utf-8") for path in stage_paths if path.exists()]
    (output_directory / "report.md").write_text("\n".join(["# GPU check\n", *sections]), encoding="utf-8")


def main(options: GpuCheckOptions) -> None:
    if unknown_stages := [name for name in options.stages if name not in STAGES]:
        sys.exit(f"error: --stages has the unknown stage {unknown_stages[0]!r}: choose from {', '.join(STAGES)}")
    if not HAS_CUDA and not options.toy:
        sys.exit(f"error: torch {torch.__version__} finds no CUDA GPU; pass --toy to run the stages on a CPU")
    versions = ", ".join(f"{name} {version}" for name, version in get_library_versions().items())
    machine_description = f"{describe_hardware(step.DEVICE)}; {versions}"
    if options.toy:
        machine_description += "; toy size"
    options.out.mkdir(parents=True, exist_ok=True)
    failed_stages = []
    for name in options.stages or STAGES:
        start_time = time.perf_counter()
        passed, output = run_stage(name, options) if options.toy else run_stage_in_subprocess(name, options)
        if not passed:
            failed_stages.append(name)
        heading = f"## {name}: {'passed' if passed else 'FAILED'} in {time.perf_counter() - start_time:.0f} s"
        section = f"{heading}\n\n{machine_description}\n\n{output}"
        print(section, flush=True)
        (options.out / f"{name}.md").write_text(section, encoding="utf-8")
        write_report(options.out)
    print(f"The report is {options.out / 'report.md'}.")
    if failed_stages:
        sys.exit(f"error: these stages failed: {', '.join(failed_stages)}")


if __name__ == "__main__":
    main(tyro.cli(GpuCheckOptions, description=__doc__))
