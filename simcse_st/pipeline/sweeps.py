"""Grid search over recipe fields and seeds, summarized by mean and standard deviation."""

import csv
import gc
import hashlib
import itertools
import logging
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from simcse_st.errors import SimCSEError
from simcse_st.pipeline.runner import run_recipe
from simcse_st.recipes import NON_TRAINING_FIELDS, format_flag, make_recipe
from simcse_st.reporting import plots
from simcse_st.runs import Run
from simcse_st.storage import ManagedOutput

log = logging.getLogger(__name__)

_TABLE_NAME = "sweep.csv"
_PLOT_NAME = "sweep.png"
_UNSUPPORTED_FIELDS = ("seed", "push_to_hub")
_INVARIANT_FIELDS = (*NON_TRAINING_FIELDS, "dev", "test")  # Scores on different validation sets are not comparable.
_MAX_DIRECTORY_NAME_LENGTH = 100
_MAX_PLOT_LABEL_LENGTH = 50


@dataclass
class SweepCell:
    """One combination of the varied settings, with its results for all seeds.

    Attributes:
        settings: The value of each varied field.
        runs: The record of each finished run, by seed.
        failures: The error message of each failed run, by seed.
    """

    settings: dict[str, Any]
    runs: dict[int, Run] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """The settings as space-separated `name=value` pairs."""
        return " ".join(f"{name}={value}" for name, value in self.settings.items()) or "defaults"

    def compute_score_statistics(self, split_name: str) -> tuple[float | None, float | None]:
        """Compute statistics of the primary metric over the seeds.

        Args:
            split_name: "dev" or "test".

        Returns:
            The mean, or None without a score, and the sample standard deviation, or None without two scores.
        """
        splits = [getattr(run, split_name) for run in self.runs.values()]
        scores = [split.trained.headline for split in splits if split]
        mean = statistics.mean(scores) if scores else None
        standard_deviation = statistics.stdev(scores) if len(scores) > 1 else None
        return mean, standard_deviation


def run_sweep(
    recipe_name: str,
    grid: Mapping[str, Sequence[Any]],
    seeds: Sequence[int],
    output_directory: str | Path,
    fixed_settings: dict[str, Any],
) -> list[SweepCell]:
    """Train every combination of settings with every seed, and write sweep.csv and sweep.png.

    Finished runs are skipped unless `fixed_settings` sets `overwrite`. A failed run does not stop the others.

    Args:
        recipe_name: The recipe of every run.
        grid: The values of each varied recipe field.
        seeds: The seeds to train each combination with.
        output_directory: The directory for the summary and the run directories.
        fixed_settings: The recipe fields that all runs share.

    Returns:
        One cell for each combination, by descending mean validation score.

    Raises:
        SimCSEError: If a setting is invalid, which is checked before the first run, or if every run fails.
    """
    output_directory = Path(output_directory)
    grid = {name.replace("-", "_"): values for name, values in grid.items()}
    _validate_field_names(grid, fixed_settings)
    cells = _expand_grid(recipe_name, grid, fixed_settings)
    table_path = output_directory / _TABLE_NAME
    input_values = [*fixed_settings.values(), *itertools.chain(*grid.values())]
    output = ManagedOutput.from_files(table_path, _PLOT_NAME, inputs=input_values)
    output.require_writable_output()
    overwrite = fixed_settings.get("overwrite")
    header_prefix = ",".join([*grid, "runs,"])
    if table_path.is_file() and not overwrite and not table_path.read_text("utf-8").startswith(header_prefix):
        raise SimCSEError(f"{table_path} is from a sweep over other fields: choose another --out")
    jobs = list(itertools.product(dict.fromkeys(seeds), cells))
    if not jobs:
        raise SimCSEError("a sweep requires at least one value for --seeds, and for each field in --vary")

    for job_number, (seed, cell) in enumerate(jobs, 1):
        log.info("Run %d of %d: %s, seed %s.", job_number, len(jobs), cell.label, seed)
        run_directory = output_directory / _build_directory_name(cell) / f"seed-{seed}"
        settings = fixed_settings | cell.settings | {"seed": seed, "out": run_directory, "resume": not overwrite}
        try:
            cell.runs[seed] = run_recipe(make_recipe(recipe_name, **settings)).run
        except Exception as error:
            cell.failures[seed] = str(error) if isinstance(error, SimCSEError) else repr(error)
            log.warning("Run %d failed: %s", job_number, cell.failures[seed])
        gc.collect()  # The reference cycles between a Trainer and its callbacks keep the model alive.
    if not any(cell.runs for cell in cells):
        first_failure = next(iter(cells[0].failures.values()))
        raise SimCSEError(f"every run failed; the first error was: {first_failure}")
    cells.sort(key=_get_ranking_key)
    with output.stage_files(check_conflicts=False) as staging_directory:
        _write_table(cells, staging_directory / _TABLE_NAME)
        _write_plot(cells, staging_directory / _PLOT_NAME)
    return cells


def _validate_field_names(grid: Mapping[str, Sequence[Any]], fixed_settings: dict[str, Any]) -> None:
    for name in (*grid, *fixed_settings):
        flag = format_flag(name)
        if name in _UNSUPPORTED_FIELDS:
            raise SimCSEError(f"sweep does not accept {flag}: pass seeds as --seeds, and publish a run afterward")
        if name in grid and name in _INVARIANT_FIELDS:
            raise SimCSEError(f"sweep does not accept {flag} in --vary: it must be the same for all runs")
        if name in grid and name in fixed_settings:
            raise SimCSEError(f"sweep does not accept {flag} both in --vary and as a fixed setting: remove one")


def _expand_grid(
    recipe_name: str, grid: Mapping[str, Sequence[Any]], fixed_settings: dict[str, Any]
) -> list[SweepCell]:
    """Validate every combination, and return a cell for each distinct one."""
    cells: list[SweepCell] = []
    for values in itertools.product(*grid.values()):
        varied_settings = dict(zip(grid, values, strict=True))
        recipe = make_recipe(recipe_name, **fixed_settings | varied_settings)
        cell = SweepCell({name: getattr(recipe, name) for name in grid})
        if cell not in cells:
            cells.append(cell)
    return cells


def _get_ranking_key(cell: SweepCell) -> tuple[bool, float]:
    mean, _ = cell.compute_score_statistics("dev")
    return mean is None, -(mean or 0)


def _build_directory_name(cell: SweepCell) -> str:
    name = cell.label.replace(" ", "_")
    sanitized_name = re.sub(r"[^\w=.-]+", "_", name, flags=re.ASCII)
    if sanitized_name == name and len(name) <= _MAX_DIRECTORY_NAME_LENGTH:
        return name
    digest = hashlib.sha256(cell.label.encode()).hexdigest()
    return f"{sanitized_name[:90]}-{digest[:8]}"


def _escape_formula(value: Any) -> Any:
    """Prefix a string with a quote if a spreadsheet would evaluate it as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _write_table(cells: list[SweepCell], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*cells[0].settings, "runs", "dev_mean", "dev_sd", "test_mean", "test_sd", "failures"])
        for cell in cells:
            failures = "; ".join(f"seed {seed}: {message}" for seed, message in cell.failures.items())
            row = [
                *cell.settings.values(),
                len(cell.runs),
                *cell.compute_score_statistics("dev"),
                *cell.compute_score_statistics("test"),
                failures,
            ]
            writer.writerow([_escape_formula(value) for value in row])


def _write_plot(cells: list[SweepCell], path: Path) -> None:
    finished_cells = [cell for cell in cells if cell.runs]
    series = {}
    for split_name in ("dev", "test"):
        first_mean, _ = finished_cells[0].compute_score_statistics(split_name)
        if first_mean is not None:
            series[split_name] = [cell.compute_score_statistics(split_name) for cell in finished_cells]
    first_run = next(iter(finished_cells[0].runs.values()))
    split = first_run.dev or first_run.test
    metric_title = split.trained.metric.title if split else "not measured"
    labels = [cell.label[-_MAX_PLOT_LABEL_LENGTH:] for cell in finished_cells]
    path.write_bytes(plots.plot_error_bars(labels, series, f"{metric_title}, mean ± sd"))
