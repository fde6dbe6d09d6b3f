"""Keep a run's best weights in memory: on a GPU, a checkpoint takes longer than the steps between two evaluations."""

import math
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.base.evaluation import BaseEvaluator
from torch import Tensor

from simcse_st.errors import SimCSEError


class KeepBest(BaseEvaluator):
    """Wraps an evaluator, under any Trainer or `fit`, and keeps a copy of the weights with the best score.

    Args:
        evaluator: Its `primary_metric` and `greater_is_better` define the best score.

    Attributes:
        curve: (step, score) for each evaluation. The score is None if it was not finite.
        weights: The best state dict, on the model's device. It is empty until a score is finite.

    >>> from simcse_st import STSBEvaluator
    >>> model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    >>> best = KeepBest(STSBEvaluator(["A man sings.", "A man sings."], ["A man sings.", "It rains."], [5, 0]))
    >>> _ = best(model, steps=10)  # a Trainer makes this call, if it is given evaluator=best
    >>> best.restore(model)
    >>> best.best[0]
    10
    """

    def __init__(self, evaluator: BaseEvaluator) -> None:
        super().__init__()
        self.evaluator = evaluator
        self.greater_is_better = evaluator.greater_is_better
        self.primary_metric = evaluator.primary_metric
        self.curve: list[tuple[int, float | None]] = []
        self.weights: dict[str, Tensor] = {}

    @property
    def best(self) -> tuple[int, float] | None:
        """(step, score) of the best evaluation, or None if no score was finite. The earliest step wins a tie."""
        finite_points = [(step, score) for step, score in self.curve if score is not None]
        select_best = max if self.greater_is_better else min
        return select_best(finite_points, key=lambda point: point[1], default=None)

    def __call__(
        self, model: SentenceTransformer, output_path: str | None = None, epoch: float = -1, steps: int = -1
    ) -> dict[str, Any]:
        """Run the wrapped evaluator, and copy the weights if their score is the best so far.

        Args:
            model: The model to evaluate.
            output_path: Passed to the wrapped evaluator.
            epoch: Passed to the wrapped evaluator.
            steps: The training step, which is recorded in `curve`.

        Returns:
            The wrapped evaluator's metrics.
        """
        metrics = self.evaluator(model, output_path=output_path, epoch=epoch, steps=steps)
        self.primary_metric = self.evaluator.primary_metric
        score = float(metrics[self.primary_metric])
        previous_best = self.best
        self.curve.append((steps, score if math.isfinite(score) else None))
        if self.best != previous_best:
            self.weights = {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}
        return metrics

    def restore(self, model: SentenceTransformer) -> None:
        """Load the best weights into `model`.

        Raises:
            SimCSEError: If no evaluation has given a finite score.
        """
        if not self.weights:
            if self.curve:
                reason = f"no score was finite in {len(self.curve)} evaluations; lower learning_rate"
            else:
                reason = "nothing was evaluated; set eval_strategy in the training arguments"
            raise SimCSEError(f"cannot restore the best weights: {reason}")
        model.load_state_dict(self.weights)
