"""Tiny encoders with random weights, and small data sets from the demo's sentences."""

import io
import json
import string
import subprocess
import sys
import tarfile
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from loopback_hub import MockRepository
from PIL import Image
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from tokenizers import ByteLevelBPETokenizer
from tqdm import tqdm

from simcse_st import SimCSEPooling
from simcse_st.models.loading import load_encoder
from simcse_st.recipes import SAMPLE_DIRECTORY

# Tests fork and kill. A child must not die holding tqdm's lock between processes, or inherit its monitor thread's lock.
tqdm.set_lock(threading.RLock())
tqdm.monitor_interval = 0

REPOSITORY_ROOT = Path(__file__).parents[2]
SENTENCES = (SAMPLE_DIRECTORY / "sentences.txt").read_text(encoding="utf-8").splitlines()
DEV_PATH = SAMPLE_DIRECTORY / "dev.tsv"
TEST_PATH = SAMPLE_DIRECTORY / "test.tsv"
ARCHITECTURES = ["bert", "roberta", "distilbert", "modernbert"]
HIDDEN_SIZE = 32
COLORS = {"red": (220, 0, 0), "green": (0, 180, 0), "blue": (0, 0, 220), "black": (0, 0, 0), "yellow": (240, 240, 0)}


def save_encoder(architecture, directory, seed=0):
    torch.manual_seed(seed)
    config_kwargs = {
        "hidden_size": HIDDEN_SIZE,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 64,
    }
    config_kwargs["initializer_range"] = (
        0.1 if architecture == "learner" else 0.2
    )  # large enough for attention to tell tokens apart
    if architecture == "dinov2":
        config = transformers.Dinov2Config(image_size=16, patch_size=8, **config_kwargs)
        transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(directory)
    elif architecture == "roberta":
        bpe = ByteLevelBPETokenizer()
        bpe.train_from_iterator(SENTENCES, 700, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
        model = json.loads(bpe.to_str())["model"]
        merges = [tuple(pair) for pair in model["merges"]]
        transformers.RobertaTokenizer(vocab=model["vocab"], merges=merges).save_pretrained(directory)
        config = transformers.RobertaConfig(vocab_size=700, max_position_embeddings=130, **config_kwargs)
    else:
        words = Counter(word.strip(".,?") for text in SENTENCES for word in text.lower().split())
        letters = string.ascii_lowercase + string.digits
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters, *COLORS]
        tokens += [f"##{letter}" for letter in letters] + [word for word, _ in words.most_common(2000)]
        vocab = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
        transformers.BertTokenizer(vocab=vocab).save_pretrained(directory)
        config_kwargs |= {"vocab_size": len(vocab), "max_position_embeddings": 128, "pad_token_id": 0}
        if architecture == "modernbert":
            ids = {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
            config = transformers.ModernBertConfig(local_attention=8, **ids, **config_kwargs)
        elif architecture == "distilbert":
            config = transformers.DistilBertConfig(hidden_dim=config_kwargs.pop("intermediate_size"), **config_kwargs)
        else:
            config = transformers.BertConfig(**config_kwargs)
    model = transformers.AutoModel.from_config(config)
    if architecture == "learner":  # a BERT that starts as a bag of words, and so learns a toy task in a hundred steps
        model.embeddings.position_embeddings.weight.data.zero_()
    model.save_pretrained(directory)
    return str(directory)


def build_toy_model(encoder, mode="cls_mlp", head=None, dropout=0.0, device="cpu"):
    torch.manual_seed(0)
    modules = [load_encoder(encoder, dropout=dropout), SimCSEPooling(HIDDEN_SIZE, mode, head)]
    return SentenceTransformer(modules=modules, device=device)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_inverted_score_pairs(path, encoder):
    """Pairs that the encoder ranks exactly backwards, so that any training beats it and is what a run exports."""
    table = pd.read_csv(DEV_PATH, sep="\t", quoting=3)
    model = SentenceTransformer(encoder, device="cpu")
    cosines = model.similarity_pairwise(*(model.encode(table[side].tolist()) for side in ("sentence1", "sentence2")))
    table.assign(score=5 * pd.Series(-cosines).rank(pct=True)).to_csv(path, sep="\t", quoting=3, index=False)
    return path


def build_nli_rows(premises=40):
    """Every premise has an entailment, and every third a contradiction."""
    return [
        {"premise": text, "hypothesis": hypothesis, "label": label}
        for index, text in enumerate(SENTENCES[:premises])
        for label, hypothesis in enumerate([" ".join(text.split()[:5]), SENTENCES[100 + index], f"Not {text}"])
        if label < 2 or index % 3 == 0
    ]


def build_labeled_rows(count=200, seed=0):
    """Each text has one of its class's three words among four noise words."""
    rng = np.random.default_rng(seed)
    noise_words = sorted(set(" ".join(SENTENCES[:8]).lower().replace(".", "").split()))
    words = {color: [color, *string.ascii_lowercase[2 * n + 1 : 2 * n + 3]] for n, color in enumerate(COLORS)}
    labels = [list(words)[index % len(words)] for index in range(count)]
    texts = [" ".join(rng.permutation([rng.choice(words[label]), *rng.choice(noise_words, 4)])) for label in labels]
    return [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]


def write_captioned_images(directory):
    rng = np.random.default_rng(0)
    rows = []
    directory.mkdir()
    for index in range(100):
        name = list(COLORS)[index % len(COLORS)]
        pixels = (COLORS[name] + rng.integers(0, 15, (16, 16, 3))).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
        rows.append({"image": f"{index}.png", "caption": f"a {name} square"})
    write_jsonl(directory / "captions.jsonl", rows)
    return directory


def serve_datasets(hub, stsb_dev=DEV_PATH):
    """Serve small mocks of the Hub datasets that the defaults and the manual name, and return the suite's tables."""

    def to_parquet_bytes(table):
        return table.to_parquet(index=False)

    dev, test, validation = (pd.read_csv(path, sep="\t", quoting=3) for path in (DEV_PATH, TEST_PATH, stsb_dev))
    suite = {f"sts{year}": dev[10 * (year - 11) :] for year in range(12, 17)} | {"stsb-test": test, "sickr-test": dev}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(DEV_PATH, "SICK/SICK_test_annotated.txt")
    triplets = pd.DataFrame({"sent0": SENTENCES[:30], "sent1": SENTENCES[30:60], "hard_neg": SENTENCES[60:90]})
    snli = pd.DataFrame([*build_nli_rows(80), {"premise": "Left", "hypothesis": "out", "label": -1}])
    datasets = {f"mteb/{name}-sts": {"test.parquet": to_parquet_bytes(suite[name])} for name in list(suite)[:5]} | {
        "stanfordnlp/snli": {"train.parquet": to_parquet_bytes(snli)},
        "sentence-transformers/stsb": {
            "validation.parquet": to_parquet_bytes(validation.assign(score=validation.score / 5)),
            "test.parquet": to_parquet_bytes(test.assign(score=test.score / 5)),
        },
        "princeton-nlp/datasets-for-simcse": {
            "senteval.tar": archive.getvalue(),
            "wiki1m_for_simcse.txt": "\n".join(SENTENCES[:100]).encode(),
            "nli_for_simcse.csv": triplets.to_csv(index=False).encode(),
        },
    }
    hub.repos |= {f"datasets/{name}": MockRepository(files) for name, files in datasets.items()}
    return suite


def read_directory_contents(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file()
    }


def load_run_weights(run_directory):
    files = sorted(Path(run_directory, "model").rglob("*.safetensors"))
    return torch.cat([tensor.flatten() for file in files for _, tensor in sorted(load_file(file).items())])


def run_python(*arguments, **options):
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout
