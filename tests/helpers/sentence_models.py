"""Toy sentence models with the architectures of commonly published ones."""

import json

import torch
import transformers
from factories import HIDDEN_SIZE
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

PROMPTS = {"query": "find this: ", "document": "a passage: "}
RARE_WORD = "~"  # one token, which no sentence of the toy data has


def save_decoder(model_type, roberta_path, directory, **config_overrides):
    """Save a decoder such as GPT-2, or a Llama with grouped-query attention. Its tokenizer adds no special tokens."""
    bpe = json.loads(transformers.AutoTokenizer.from_pretrained(roberta_path).backend_tokenizer.to_str())["model"]
    tokenizer = transformers.GPT2Tokenizer(vocab=bpe["vocab"], merges=[tuple(pair) for pair in bpe["merges"]])
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(directory)
    config_kwargs = {
        "vocab_size": len(tokenizer),
        "hidden_size": HIDDEN_SIZE,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if model_type == "llama":
        config_kwargs |= {"num_key_value_heads": 1, "intermediate_size": 64}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **config_kwargs | config_overrides)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    return str(directory)


def save_overflowing_encoder(bert_path, directory, word=None):
    """Save a BERT with an activation above fp16's maximum of 65,504: at `word` alone, or at every token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert_path)
    model = transformers.AutoModel.from_pretrained(bert_path)
    layer = model.encoder.layer[0]
    with torch.no_grad():
        if word is None:
            layer.intermediate.dense.bias[0] = 1e5
        else:
            # After layer norm, feature 0 is sqrt(HIDDEN_SIZE - 1) = 5.6 at this token, and below 4.5 at the others.
            model.embeddings.word_embeddings.weight[tokenizer.convert_tokens_to_ids(word), 0] = 100
            layer.attention.output.dense.weight.mul_(0.01)
            layer.intermediate.dense.weight[0] = torch.eye(HIDDEN_SIZE)[0] * 1.3e4
        layer.output.dense.weight[:, 0] *= 1e-5
    tokenizer.save_pretrained(directory)
    model.save_pretrained(directory)
    return str(directory)


def build_sentence_model(encoder_path, mode="mean", *, include_prompt=True, dense=False, transformer=None, **options):
    """Build an encoder with pooling. `transformer` holds keywords for `Transformer`, and `options` for the model."""
    torch.manual_seed(0)
    modules = [Transformer(encoder_path, **transformer or {}), Pooling(HIDDEN_SIZE, mode, include_prompt)]
    if dense:
        modules += [Dense(HIDDEN_SIZE, 16), Normalize()]
    return SentenceTransformer(modules=modules, device="cpu", **options)
