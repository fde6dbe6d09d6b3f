"""The projection of embeddings to two dimensions, for the report's map."""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

MAX_PROJECTED_POINT_COUNT = 1500  # more points would slow t-SNE down without adding visible structure


def project_embeddings(embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Project a seeded sample of embeddings to two dimensions, by PCA and then t-SNE.

    Args:
        embeddings: An array of shape [text_count, embedding_dim].

    Returns:
        The sampled row indices, of shape [sample_size], and their coordinates, of shape [sample_size, 2].
    """
    sample_indices = np.random.default_rng(0).permutation(len(embeddings))[:MAX_PROJECTED_POINT_COUNT]
    pca = PCA(min(50, len(sample_indices), embeddings.shape[1]), random_state=0)
    tsne = TSNE(perplexity=min(30, (len(sample_indices) - 1) / 3), max_iter=500, random_state=0)
    return sample_indices, tsne.fit_transform(pca.fit_transform(embeddings[sample_indices]))
