"""Self-describing scores, so that cards and reports need no code for a particular metric.

run.json stores these fields, and users' card templates read these attributes, so their names are fixed.
"""

from typing import Any, Literal

from pydantic import BaseModel


class Figure(BaseModel):
    """The display title and the decimal places of one measure."""

    title: str
    digits: int = 2

    def format(self, value: float | None) -> str:
        """Format `value` for display."""
        return "n/a" if value is None else f"{value:,.{self.digits}f}"


class Metric(BaseModel):
    """A set of related measures. The first of `figures` is the primary metric, for which higher is better."""

    figures: dict[str, Figure]
    unit: str  # what is counted, such as "pairs"
    meaning: str  # the explanation on a model card
    hub_task: str = "sentence-similarity"
    hub_name: str | None = None  # the Hub's name for the primary metric, if it has one

    @property
    def name(self) -> str:
        """The key of the primary metric."""
        return next(iter(self.figures))

    @property
    def title(self) -> str:
        """The display title of the primary metric."""
        return self.figures[self.name].title


class Score(BaseModel):
    """One model's values on one data set. Each is an attribute too: `score.spearman`, `score.pairs`."""

    metric: Metric
    count: int
    values: dict[str, float | None]

    @property
    def headline(self) -> float:
        """The value of the primary metric."""
        value = self.values[self.metric.name]
        assert value is not None
        return value

    @property
    def figures(self) -> dict[str, Any]:
        """All values, and the row count under the name of its unit."""
        return self.values | {self.metric.unit: self.count}

    def __getattr__(self, name: str) -> Any:
        if "values" in vars(self) and name in self.figures:
            return self.figures[name]
        raise AttributeError(name)


class Difference(BaseModel):
    """The difference of two models' primary metrics, with its 95% paired bootstrap interval."""

    value: float
    interval: tuple[float, float]
    p_value: float

    @property
    def verdict(self) -> Literal["better", "worse", "too close to tell"]:
        """The verdict: which side of zero the interval lies on."""
        low, high = self.interval
        return "better" if low > 0 else "worse" if high < 0 else "too close to tell"

    def format_verdict(self, title: str, baseline_name: str = "the base model") -> str:
        """Format the verdict, given the metric's `title` and `baseline_name`."""
        is_inconclusive = self.verdict == "too close to tell"
        comparison = (
            f"Too close to tell from {baseline_name}"
            if is_inconclusive
            else f"{self.verdict.title()} than {baseline_name}"
        )
        low, high = self.interval
        interval = f"a 95% interval of {low:+.2f} to {high:+.2f}"
        return f"{comparison}: the difference in {title} is {self.value:+.2f}, with {interval}."


# Defined here because runs of format version 1 store these metrics' values without their definitions.
SPEARMAN_METRIC = Metric(
    figures={
        "spearman": Figure(title="Spearman × 100"),
        "alignment": Figure(title="Alignment", digits=4),
        "uniformity": Figure(title="Uniformity", digits=4),
    },
    unit="pairs",
    meaning="Spearman is the rank correlation of the model's similarities with the gold scores. On unit vectors, "
    "alignment is the mean squared distance of the pairs rated at least 4 of 5, and uniformity is log mean exp(−2d²) "
    "over all pairs of sentences (Wang and Isola, 2020). Lower is better for those two.",
    hub_name="spearman_cosine",
)
TOP1_METRIC = Metric(
    figures={
        "top1": Figure(title="Top-1 accuracy"),
        "top1_forward": Figure(title="First finds second"),
        "top1_backward": Figure(title="Second finds first"),
        "chance": Figure(title="Chance"),
    },
    unit="pairs",
    meaning="Top-1 accuracy is the percentage of items whose nearest item on the other side is their own partner, "
    "as the mean of both directions.",
    hub_task="feature-extraction",
)
