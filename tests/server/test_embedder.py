"""The server's embeddings and token counts for models that are not one transformer."""

import numpy as np
from factories import SENTENCES
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Router, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding
from tokenizers import Tokenizer

from simcse_st.server.embedder import TextEmbedder


def test_static_model_counts_no_special_tokens(encoder_paths):
    tokenizer = Tokenizer.from_file(f"{encoder_paths['bert']}/tokenizer.json")
    tokenizer.enable_truncation(4)
    model = SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=8)], device="cpu")
    results = TextEmbedder(model, "fp32", None)(["the man", "the man " * 9])
    assert [result[1:] for result in results] == [(2, False), (4, True)]
    np.testing.assert_allclose(results[0].embedding, model.encode("the man"), atol=1e-6)


def test_two_tower_model_uses_its_text_tower_by_default(encoder_paths):
    encoders = {"image": Transformer(encoder_paths["dinov2"]), "text": Transformer(encoder_paths["bert"])}
    towers = {name: [encoder, Pooling(encoder.get_embedding_dimension())] for name, encoder in encoders.items()}
    model = SentenceTransformer(modules=[Router(towers, default_route="image")], device="cpu")
    (result,) = TextEmbedder(model, "fp32", None)(SENTENCES[:1])
    np.testing.assert_allclose(result.embedding, model.encode(SENTENCES[0], task="text"), atol=1e-5)
    assert result.token_count == len(encoders["text"].tokenizer.encode(SENTENCES[0]))
