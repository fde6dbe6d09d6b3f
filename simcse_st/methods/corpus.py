"""The base class of `adapt` and `static`, which train on a user's corpus with a frozen sentence embedding model."""

import numpy as np
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Router

from simcse_st.data.readers import read_sentences
from simcse_st.data.rows import ReadResult
from simcse_st.encoding.bulk_encoder import BulkEncoder
from simcse_st.errors import SimCSEError
from simcse_st.methods.finetuning import require_vocabulary_coverage
from simcse_st.methods.interface import TrainingMethod
from simcse_st.methods.splits import get_reader_options
from simcse_st.recipes.corpus import CorpusRecipe

# With about four texts per topic, a text's neighbors are too often on another topic. This allows for 150 topics.
_MIN_CORPUS_SIZE = 800


class CorpusMethod[RecipeT: CorpusRecipe](TrainingMethod[RecipeT]):
    """A method that embeds its corpus once with the base model, and trains on those embeddings."""

    def read_corpus(self) -> ReadResult:
        """Read the distinct texts of --train."""
        return read_sentences(self.recipe.train, **get_reader_options(self.recipe))

    def require_min_corpus_size(self, corpus: ReadResult) -> None:
        """Raise `SimCSEError` if `corpus` is so small that training would likely degrade the model."""
        text_count = len(corpus.table)
        if text_count < _MIN_CORPUS_SIZE:
            raise SimCSEError(
                f"--train {corpus.info.name} has {text_count} distinct texts, and {self.recipe.name} requires at "
                f"least {_MIN_CORPUS_SIZE}: add texts, or use {self.recipe.base_model} unchanged"
            )

    def embed_with_frozen_base_model(self, texts: list[str], device: str) -> tuple[SentenceTransformer, torch.Tensor]:
        """Load --base-model on `device`, freeze it, and embed `texts`.

        Returns:
            The model, and its normalized embeddings [text_count, dimension] on the CPU, ignoring any `truncate_dim`.
        """
        model_name = self.recipe.base_model
        model = self.load_base_model(device).requires_grad_(False)
        if isinstance(model[0], Router) or "text" not in model[0].modalities:
            raise SimCSEError(
                f"{self.recipe.name} requires a single text encoder, and --base-model {model_name} is not one"
            )
        require_vocabulary_coverage(model.tokenizer, texts, model_name)
        model.truncate_dim = None
        embeddings = BulkEncoder(model, self.recipe.precision)(texts, normalize=True)
        return model, torch.from_numpy(embeddings)


def build_row_index_dataset(row_count: int) -> Dataset:
    """Build the dataset for a loss that stores its inputs. The Trainer passes the "label" column to it unchanged."""
    return Dataset.from_dict({"label": np.arange(row_count)})
