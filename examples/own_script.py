"""Fine-tune with simcse_st's loss, pooling and evaluator in a plain sentence-transformers script.

python examples/own_script.py BASE_MODEL OUTPUT_DIRECTORY [trainer|fit]
"""

import sys

import torch
from datasets import Dataset
from sentence_transformers import (
    InputExample,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.base.modules import Transformer
from torch.utils.data import DataLoader

from simcse_st import KeepBest, SimCSELoss, SimCSEPooling, STSBEvaluator, export
from simcse_st.recipes import SAMPLE_DIRECTORY


def main(base_model: str, output_directory: str, loop: str = "trainer") -> KeepBest:
    sentences = (SAMPLE_DIRECTORY / "sentences.txt").read_text(encoding="utf-8").splitlines()[:320]
    transformer = Transformer(base_model)
    model = SentenceTransformer(modules=[transformer, SimCSEPooling(transformer.get_embedding_dimension(), "cls_mlp")])
    loss = SimCSELoss(model, temperature=0.05)
    keep_best = KeepBest(STSBEvaluator.load(SAMPLE_DIRECTORY / "dev.tsv", name="dev"))
    fp16 = torch.cuda.is_available()

    if loop == "fit":
        dataloader = DataLoader([InputExample(texts=[text]) for text in sentences], batch_size=32, shuffle=True)
        model.fit([(dataloader, loss)], evaluator=keep_best, evaluation_steps=3, warmup_steps=0, use_amp=fp16)
    else:
        args = SentenceTransformerTrainingArguments(
            output_directory,
            num_train_epochs=1,
            per_device_train_batch_size=32,
            learning_rate=3e-5,
            fp16=fp16,
            eval_strategy="steps",
            eval_steps=3,
            save_strategy="no",
        )
        dataset = Dataset.from_dict({"text": sentences})
        SentenceTransformerTrainer(model, args, dataset, loss=loss, evaluator=keep_best).train()

    keep_best.restore(model)  # both loops leave the last weights in the model, not the best
    export(model, output_directory)
    print(f"(step, validation Spearman): {keep_best.best}; load it with SentenceTransformer({output_directory!r})")
    return keep_best


if __name__ == "__main__":
    main(*sys.argv[1:])
