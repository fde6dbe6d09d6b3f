"""Train a two-tower model on synthetic pairs, then run ablations that show when retrieval fails.

python examples/two_towers.py

Each pair is a 32-dimensional and a 24-dimensional noisy view of one latent vector.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from tabulate import tabulate

from simcse_st import ClipLoss
from simcse_st.evaluation.geometry import compute_cosine_statistics
from simcse_st.evaluation.matching import compute_top1_hits
from simcse_st.losses.infonce import compute_info_nce
from simcse_st.modules.towers import build_two_tower_model, build_vector_tower
from simcse_st.similarity import normalize_embeddings

INPUT_DIMENSIONS = {"query": 32, "document": 24}
LATENT_DIMENSION = 8
NOISE_STD = 0.35
TRAIN_PAIR_COUNT = 2000
TEST_PAIR_COUNT = 200
STEP_COUNT = 250
BATCH_SIZE = 128
TEMPERATURE = 0.1

EmbeddingPair = tuple[np.ndarray, np.ndarray]


def generate_views() -> list[torch.Tensor]:
    """Return one tensor of shape [pair_count, input_dimension] for each tower."""
    rng = np.random.default_rng(0)
    latents = rng.normal(size=(TRAIN_PAIR_COUNT + TEST_PAIR_COUNT, LATENT_DIMENSION))
    projections = [rng.normal(size=(LATENT_DIMENSION, dimension)) for dimension in INPUT_DIMENSIONS.values()]
    views = [np.tanh(latents @ projection / math.sqrt(LATENT_DIMENSION)) for projection in projections]
    return [torch.tensor(1 + view + NOISE_STD * rng.normal(size=view.shape), dtype=torch.float32) for view in views]


def build_features(views: Iterable[torch.Tensor]) -> list[dict[str, Any]]:
    return [{"sentence_embedding": view, "task": route} for route, view in zip(INPUT_DIMENSIONS, views, strict=True)]


def train_and_encode(
    views: list[torch.Tensor],
    seed: int = 0,
    step_count: int = STEP_COUNT,
    batch_size: int = BATCH_SIZE,
    temperature: float = TEMPERATURE,
) -> tuple[EmbeddingPair, float]:
    """Train a new model. Return its embeddings of the test pairs, and the mean loss of its last 20 steps."""
    torch.manual_seed(seed)
    towers = {route: build_vector_tower(dimension, 16, 64) for route, dimension in INPUT_DIMENSIONS.items()}
    model = build_two_tower_model(towers, "cpu")
    loss_function = ClipLoss(model, temperature, learn=False)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    losses = []
    for _ in range(step_count):
        row_indices = torch.randperm(TRAIN_PAIR_COUNT)[:batch_size]
        loss = loss_function(build_features(view[row_indices] for view in views))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    final_loss = float(np.mean(losses[-20:])) if losses else math.nan
    return encode_test_pairs(model, views), final_loss


def encode_test_pairs(model: SentenceTransformer, views: list[torch.Tensor]) -> EmbeddingPair:
    queries, documents = (view[TRAIN_PAIR_COUNT:].tolist() for view in views)
    return model.encode(queries, task="query"), model.encode(documents, task="document")


def compute_top1_accuracies(queries: np.ndarray, documents: np.ndarray) -> list[float]:
    """Return the top-1 accuracy from queries to documents, and from documents to queries."""
    return [compute_top1_hits(queries, documents).mean(), compute_top1_hits(documents, queries).mean()]


def print_table(title: str, rows: list[list[Any]], *headers: str) -> None:
    print(f"\n{title}\n{tabulate(rows, headers, floatfmt='.3f')}")


def print_temperature_sweep(views: list[torch.Tensor]) -> None:
    rows = []
    for temperature in (0.005, 0.03, TEMPERATURE, 0.3, 1, 10):
        (queries, documents), train_loss = train_and_encode(views, temperature=temperature)
        cosines = normalize_embeddings(queries) @ normalize_embeddings(documents).T
        test_loss = compute_info_nce(torch.from_numpy(cosines[:BATCH_SIZE, :BATCH_SIZE]) / temperature).item()
        rows.append([temperature, *compute_top1_accuracies(queries, documents), train_loss, test_loss, cosines.std()])
    title = f"Temperature (the loss at chance is ln {BATCH_SIZE} = {math.log(BATCH_SIZE):.3f})"
    print_table(title, rows, "temperature", "top-1 ->", "top-1 <-", "train loss", "test loss", "std of cosines")


def main() -> dict[str, list[float]]:
    views = generate_views()
    untrained_embeddings, _ = train_and_encode(views, step_count=0)
    (queries, documents), _ = train_and_encode(views)
    anisotropy_rows = [
        ["before", *vars(compute_cosine_statistics(untrained_embeddings[0])).values()],
        ["after", *vars(compute_cosine_statistics(queries)).values()],
    ]
    title = "Anisotropy: cosines of distinct items in one tower"
    print_table(title, anisotropy_rows, "", "uniformity", "mean", "min", "max")
    print_temperature_sweep(views)

    norms = np.exp(np.random.default_rng(1).normal(size=(2, TEST_PAIR_COUNT, 1)))
    unnormalized_predictions = [
        (queries @ (documents * norms[0]).T).argmax(1),
        (documents @ (queries * norms[1]).T).argmax(1),
    ]
    small_batch_embeddings, _ = train_and_encode(views, batch_size=2)
    (_, other_seed_documents), _ = train_and_encode(views, seed=1)
    results = {
        "trained": compute_top1_accuracies(queries, documents),
        "no training": compute_top1_accuracies(*untrained_embeddings),
        "uneven norms, not normalized": [
            float(np.mean(predictions == np.arange(TEST_PAIR_COUNT))) for predictions in unnormalized_predictions
        ],
        "batch size 2": compute_top1_accuracies(*small_batch_embeddings),
        "towers from different seeds": compute_top1_accuracies(queries, other_seed_documents),
    }
    title = f"Ablations ({TEST_PAIR_COUNT} test pairs; chance is {1 / TEST_PAIR_COUNT})"
    print_table(title, [[name, *scores] for name, scores in results.items()], "", "top-1 ->", "top-1 <-")
    normalized_count = len(set((queries @ documents.T).argmax(1)))
    unnormalized_count = len(set(unnormalized_predictions[0]))
    print(f"\nSearch returns {normalized_count} distinct items when normalized, and {unnormalized_count} when not.")
    return results


if __name__ == "__main__":
    main()
