"""Ward clustering of graph-smoothed embeddings, with the number of clusters chosen by the silhouette.

The constants were chosen on subsets of Banking77's and HWU64's training texts.
"""

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from simcse_st.similarity import find_top_k, normalize_embeddings

MAX_SAMPLE_SIZE = 5000  # the hierarchy takes quadratic time and memory
_MAX_NEIGHBOR_COUNT = 10
_SMOOTHING_STEP_COUNT = 4
_MIN_MEAN_CLUSTER_SIZE = 10
_CANDIDATE_COUNT = 64
_PENALTY_PER_CLUSTER = 0.001  # the silhouette has a wide plateau, whose start is nearer the true count than its peak
_MIN_VARIANCE = 1e-9  # below this, the embeddings differ only by rounding
_BLOCK_SIZE = 8192


def cluster_embeddings(embeddings: np.ndarray, cluster_count: int | None = None) -> np.ndarray:
    """Assign every embedding to a cluster. The result is deterministic.

    Args:
        embeddings: Normalized embeddings of shape [row_count, dimension].
        cluster_count: The number of clusters, at most `MAX_SAMPLE_SIZE`. By default it is estimated.

    Returns:
        The cluster of each row, counted from 0 in descending order of size.
    """
    sample_indices = np.sort(np.random.default_rng(0).permutation(len(embeddings))[:MAX_SAMPLE_SIZE])
    sample = embeddings[sample_indices]
    if sample.var(0).sum() < _MIN_VARIANCE:
        return np.zeros(len(embeddings), np.int64)
    mean = sample.mean(0)  # centering removes the direction that all embeddings of an anisotropic model share
    sample = normalize_embeddings(sample - mean)
    hierarchy = _build_hierarchy(_smooth_embeddings(sample))
    sample_clusters = _cut_hierarchy(hierarchy, cluster_count or _estimate_cluster_count(hierarchy, sample))

    centroids = normalize_embeddings(_compute_cluster_means(sample, sample_clusters))
    blocks = np.split(embeddings, range(_BLOCK_SIZE, len(embeddings), _BLOCK_SIZE))
    clusters = np.concatenate([find_top_k(block - mean, centroids, 1, "dot")[1][:, 0] for block in blocks])
    clusters[sample_indices] = sample_clusters
    return np.argsort(np.argsort(-np.bincount(clusters), kind="stable"))[clusters]


def _smooth_embeddings(embeddings: np.ndarray) -> np.ndarray:
    """Average each embedding with its nearest neighbors repeatedly, which contracts dense regions as UMAP does."""
    row_count = len(embeddings)
    neighbor_count = min(_MAX_NEIGHBOR_COUNT, row_count // _MIN_MEAN_CLUSTER_SIZE)
    if not neighbor_count:
        return embeddings
    _, neighbors = find_top_k(embeddings, embeddings, neighbor_count, "dot", exclude_self=True)
    weights = np.tile(np.arange(1, neighbor_count + 1, dtype=np.float32) ** -0.5, row_count)
    row_starts = np.arange(row_count + 1) * neighbor_count
    graph = sparse.csr_array((weights, neighbors.ravel(), row_starts), shape=(row_count, row_count))
    graph = graph + graph.T + sparse.eye_array(row_count, dtype=np.float32)
    transitions = sparse.diags_array(1 / graph.sum(1)) @ graph
    for _ in range(_SMOOTHING_STEP_COUNT):
        embeddings = transitions @ embeddings
    return normalize_embeddings(embeddings)


def _build_hierarchy(embeddings: np.ndarray) -> np.ndarray:
    cosines = squareform(embeddings @ embeddings.T, checks=False)  # many times faster than scipy's pdist
    return linkage(np.sqrt(np.maximum(1 - cosines, 0)), "ward")


def _cut_hierarchy(hierarchy: np.ndarray, cluster_count: int) -> np.ndarray:
    return fcluster(hierarchy, cluster_count, "maxclust") - 1


def _estimate_cluster_count(hierarchy: np.ndarray, embeddings: np.ndarray) -> int:
    # A few dozen texts may have smaller clusters.
    max_count = max(2, len(embeddings) // _MIN_MEAN_CLUSTER_SIZE, min(len(embeddings) // 2, _MIN_MEAN_CLUSTER_SIZE))
    counts = np.unique(np.geomspace(2, max_count, _CANDIDATE_COUNT).round().astype(int))
    silhouettes = np.array([compute_silhouette(embeddings, _cut_hierarchy(hierarchy, count)) for count in counts])
    return int(counts[np.argmax(silhouettes * (1 - _PENALTY_PER_CLUSTER * counts))])


def compute_silhouette(embeddings: np.ndarray, clusters: np.ndarray) -> float:
    """Compute scikit-learn's cosine `silhouette_score` from the cluster means, without the pairwise distances.

    Args:
        embeddings: Normalized embeddings of shape [row_count, dimension].
        clusters: The cluster of each row, counted from 0, with no empty cluster.

    Returns:
        The mean silhouette, or 0 for a single cluster.
    """
    if not clusters.any():
        return 0.0
    rows = np.arange(len(embeddings))
    sizes = np.bincount(clusters)[clusters]
    mean_distances = 1 - embeddings @ _compute_cluster_means(embeddings, clusters).T
    own_distances = mean_distances[rows, clusters] * sizes / np.maximum(sizes - 1, 1)
    mean_distances[rows, clusters] = np.inf
    other_distances = mean_distances.min(1)
    silhouettes = (other_distances - own_distances) / np.maximum(own_distances, other_distances).clip(min=1e-6)
    return float(np.where(sizes > 1, silhouettes, 0).mean())


def _compute_cluster_means(embeddings: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    weights = (1 / np.bincount(clusters)[clusters]).astype(embeddings.dtype)
    return sparse.csr_array((weights, (clusters, np.arange(len(clusters))))) @ embeddings
