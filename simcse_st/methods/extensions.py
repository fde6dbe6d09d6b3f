"""LoRA and Matryoshka training, which any method that fine-tunes a text encoder can add."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MatryoshkaLoss
from torch import nn

from simcse_st.errors import SimCSEError
from simcse_st.modules.heads import PairClassifier
from simcse_st.modules.pooling import SimCSEPooling, find_module


def add_lora_adapter(model: SentenceTransformer, rank: int | None) -> None:
    """Freeze the encoder of `model`, and add an adapter of `rank` to each linear layer. None changes nothing."""
    if rank is None:
        return
    if find_spec("peft") is None:
        raise SimCSEError(
            f"--lora-rank {rank} requires the peft extra: pip install '.[peft]' in a checkout of simcse_st"
        )
    from peft import LoraConfig

    # BERT's pooler is unused, and DistributedDataParallel would wait for its adapter's gradient.
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", exclude_modules=r"(.*\.)?pooler\..*")
    model[0].model.add_adapter(config)


def list_truncated_dimensions(model: SentenceTransformer, dimensions: Sequence[int]) -> list[int]:
    """Return the distinct values of --matryoshka-dimensions below the size of `model`, in descending order.

    Raises:
        SimCSEError: If a value exceeds that size, or none is below it.
    """
    if not dimensions:
        return []
    full_dimension = model.get_embedding_dimension()
    if max(dimensions) > full_dimension or min(dimensions) == full_dimension:
        raise SimCSEError(
            f"--matryoshka-dimensions {' '.join(map(str, dimensions))} must be below the model's embedding "
            f"dimension, {full_dimension}"
        )
    return sorted(set(dimensions) - {full_dimension}, reverse=True)


def wrap_matryoshka_loss(model: SentenceTransformer, loss: nn.Module, dimensions: Sequence[int]) -> nn.Module:
    """Return the sum of `loss` over the full embedding and each prefix in `dimensions`, or `loss` if there is none."""
    if not dimensions:
        return loss
    flag = f"--matryoshka-dimensions {' '.join(map(str, dimensions))}"
    pooling = find_module(model, SimCSEPooling)
    if pooling is not None and pooling.head != "none":
        raise SimCSEError(f"{flag} would truncate the output of the {pooling.head} head: pass --head none")
    if find_module(model, PairClassifier) is not None:
        raise SimCSEError(f"{flag} does not apply to a classifier over NLI pairs: use the sup recipe")
    return MatryoshkaLoss(model, loss, [model.get_embedding_dimension(), *list_truncated_dimensions(model, dimensions)])


def describe_extensions(settings: dict[str, Any]) -> dict[str, object]:
    """Return the model card's rows for LoRA and Matryoshka training. An older run has neither setting."""
    rows: dict[str, object] = {}
    if settings.get("lora_rank"):
        rows["LoRA rank"] = f"{settings['lora_rank']}, merged into the weights"
    if settings.get("matryoshka_dimensions"):
        rows["Matryoshka dimensions"] = ", ".join(map(str, settings["matryoshka_dimensions"]))
    return rows
