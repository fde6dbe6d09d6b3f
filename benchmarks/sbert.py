"""Compare one epoch of the `sbert` recipe on NLI data with the library's `SoftmaxLoss` at the same settings.

python benchmarks/sbert.py --train snli-train.jsonl.gz --test stsb-test.jsonl.gz
"""

import tempfile
from typing import Literal

import tyro
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

import simcse_st
from simcse_st.cli.console import silence_library_logs
from simcse_st.data.readers import read_labeled_pairs
from simcse_st.kernels.precision import choose_precision
from simcse_st.models.loading import load_model
from simcse_st.recipes import SNLI, STSB, make_recipe


def train_with_stock_loss(model: SentenceTransformer, train: str, output_directory: str) -> SentenceTransformer:
    recipe = make_recipe("sbert")
    precision = choose_precision(model.device)
    args = SentenceTransformerTrainingArguments(
        output_directory,
        num_train_epochs=1,
        per_device_train_batch_size=recipe.batch_size,
        learning_rate=recipe.learning_rate,
        warmup_steps=recipe.warmup,
        seed=recipe.seed,
        fp16=precision == "fp16",
        bf16=precision == "bf16",
        use_cpu=model.device.type == "cpu",
        save_strategy="no",
        report_to=[],
    )
    model.model_card_data.generate_widget_examples = False
    loss = SoftmaxLoss(model, model.get_embedding_dimension(), 3)
    trainer = SentenceTransformerTrainer(model, args, read_labeled_pairs(train).table, loss=loss)
    trainer.train()
    return trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)


def main(
    train: str = SNLI,
    test: str = STSB,
    base_model: str = "cross-encoder/ms-marco-MiniLM-L6-v2",
    only: Literal["ours", "stock"] | None = None,
) -> None:
    """Train and evaluate both. Each keeps its last step, so that checkpoint selection favors neither."""
    silence_library_logs()

    def print_spearman(name: str, model: object) -> None:
        (metrics,) = simcse_st.evaluate(model, data=test).values()
        print(f"{name}: Spearman {metrics['spearman']:.2f}", flush=True)

    print_spearman(f"{base_model} with mean pooling", load_model(base_model))
    with tempfile.TemporaryDirectory() as output_directory:
        if only != "stock":
            result = simcse_st.train("sbert", train=train, dev="none", base_model=base_model, out=output_directory)
            print_spearman("sbert", result.model_path)
        if only != "ours":
            print_spearman("stock SoftmaxLoss", train_with_stock_loss(load_model(base_model), train, output_directory))


if __name__ == "__main__":
    tyro.cli(main)
