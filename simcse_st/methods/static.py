"""The `static` method: static token embeddings and a small head, distilled from a teacher for one corpus."""

from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from torch import Tensor, nn

from simcse_st.encoding.bulk_encoder import BulkEncoder
from simcse_st.errors import SimCSEError
from simcse_st.evaluation.geometry import compute_paired_cosines
from simcse_st.evaluation.near_duplicates import SignatureSet
from simcse_st.losses.imitation import ImitationLoss
from simcse_st.methods.corpus import CorpusMethod, build_row_index_dataset
from simcse_st.methods.interface import RunData, TrainingPlan, TrainingTask
from simcse_st.methods.splits import read_explicit_split, select_training_rows
from simcse_st.modules.residual import INPUT_GAIN, build_dense
from simcse_st.modules.shifts import TokenShifts
from simcse_st.publishing.card_sections import CardSections
from simcse_st.recipes.corpus import StaticRecipe
from simcse_st.runs import Run
from simcse_st.similarity import find_top_k
from simcse_st.tokenization.backend import copy_backend_tokenizer
from simcse_st.tokenization.bulk_tokenizer import NO_LIMIT, tokenize_texts

_MAX_HELD_OUT_COUNT = 200  # Enough to estimate the mean cosine to about 0.005.
_AGREEMENT_TOP_K = 10


class StaticMethod(CorpusMethod[StaticRecipe]):
    """Distills --base-model into a model without a transformer.

    Attributes:
        held_out_texts: The corpus texts on which the agreement with the teacher is measured. `read_data` sets them.
        teacher_embeddings: The teacher's embeddings of the training texts. `build_task` sets them.
        held_out_teacher_embeddings: The teacher's embeddings of `held_out_texts`. `build_task` sets them.
    """

    can_keep_base_model = False
    held_out_texts: list[str]
    teacher_embeddings: Tensor
    held_out_teacher_embeddings: np.ndarray

    def read_data(self) -> RunData:
        """Read the corpus, and hold out up to a tenth of it."""
        validation_task = read_explicit_split(self.recipe, "dev")
        test_task = read_explicit_split(self.recipe, "test")
        corpus = self.read_corpus()
        self.require_min_corpus_size(corpus)
        shuffled_indices = np.random.default_rng(0).permutation(len(corpus.table))  # The same split for every --seed.
        held_out_count = min(_MAX_HELD_OUT_COUNT, len(shuffled_indices) // 10)
        held_out_indices, training_indices = np.split(shuffled_indices, [held_out_count])
        held_out_texts = corpus.table.select(held_out_indices)["text"][:]
        training_rows = select_training_rows(corpus, np.sort(training_indices))
        # The agreement must predict that on new texts, so near-duplicates of training texts are not measured.
        is_seen = SignatureSet.from_texts(training_rows.table["text"][:]).match_texts(held_out_texts)
        self.held_out_texts = [held_out_texts[index] for index in np.flatnonzero(~is_seen)]
        return RunData(training_rows, validation_task, test_task)

    def build_task(self, data: RunData, plan: TrainingPlan) -> TrainingTask:
        """Embed the corpus with the teacher, and initialize the student from the teacher's input embeddings."""
        recipe = self.recipe
        texts = data.train.table["text"][:]
        teacher, self.teacher_embeddings = self.embed_with_frozen_base_model(texts, plan.device)
        self.held_out_teacher_embeddings = BulkEncoder(teacher, "fp32")(self.held_out_texts)
        token_embeddings = _get_input_embeddings(teacher, recipe.base_model)
        sequences = tokenize_texts(teacher.tokenizer, texts, min(teacher.max_seq_length, NO_LIMIT))
        corpus_token_ids = torch.from_numpy(np.unique(sequences.ids)).long()
        token_embeddings = token_embeddings - token_embeddings[corpus_token_ids].mean(0)
        scale = INPUT_GAIN / token_embeddings[corpus_token_ids].norm(dim=1).mean()
        static_embedding = StaticEmbedding(copy_backend_tokenizer(teacher.tokenizer), token_embeddings * scale)
        hidden_layer = nn.Linear(token_embeddings.shape[1], recipe.hidden_units)
        modules = [
            static_embedding.requires_grad_(False),
            TokenShifts.from_table(static_embedding, corpus_token_ids),
            Normalize(),
            build_dense(INPUT_GAIN * hidden_layer.weight.detach(), hidden_layer.bias.detach(), nn.ReLU()),
            Dense(recipe.hidden_units, self.teacher_embeddings.shape[1], activation_function=nn.Identity()),
            Normalize(),
        ]
        model = SentenceTransformer(modules=modules, device=plan.device)
        loss = ImitationLoss(model, sequences, self.teacher_embeddings, recipe.token_dropout).to(plan.device)
        learning_rates = {
            r"\.shifts$": recipe.table_learning_rate,
            # The hidden layer's inputs are unit vectors with small entries, so its weights and updates are scaled up.
            r"\.3\.linear\.weight$": INPUT_GAIN * recipe.learning_rate,
        }
        training_arguments = {"learning_rate_mapping": learning_rates, "max_grad_norm": 0}
        return TrainingTask(model, loss, build_row_index_dataset(len(texts)), training_arguments=training_arguments)

    def finalize_model(self, task: TrainingTask, data: RunData) -> dict[str, Any]:
        """Merge the learned shifts into the token embeddings, and measure the agreement with the teacher.

        After the merge the model has only stock modules, so the agreement is that of the export.
        """
        model = task.model
        model[1].merge_into_table(model[0])
        del model[1]
        if not self.held_out_texts:
            return {"agreement": None}
        encoder = BulkEncoder(model, "fp32")
        held_out_embeddings = encoder(self.held_out_texts)
        corpus_embeddings = encoder(data.train.table["text"][:])
        _, student_neighbors = find_top_k(held_out_embeddings, corpus_embeddings, _AGREEMENT_TOP_K)
        _, teacher_neighbors = find_top_k(
            self.held_out_teacher_embeddings, self.teacher_embeddings.numpy(), _AGREEMENT_TOP_K
        )
        is_shared_neighbor = (student_neighbors[:, :, None] == teacher_neighbors[:, None, :]).any(axis=2)
        agreement = {
            "texts": len(held_out_embeddings),
            "cosine": float(compute_paired_cosines(held_out_embeddings, self.held_out_teacher_embeddings).mean()),
            "shared_neighbours": float(is_shared_neighbor.mean()),
        }
        return {"agreement": agreement}

    @classmethod
    def describe_run(cls, run: Run) -> CardSections:
        """Describe the student, and its agreement with the teacher."""
        settings = run.settings
        agreement = (run.model_extra or {})["agreement"]
        agreement_sentence = "Agreement with the teacher was not measured: each held-out text has a near-duplicate."
        if agreement:
            agreement_sentence = (
                f"On {agreement['texts']:,} held-out texts of the corpus, its embeddings have a mean cosine "
                f"similarity of {agreement['cosine']:.3f} with the teacher's, and it retrieves "
                f"{agreement['shared_neighbours']:.0%} of the teacher's {_AGREEMENT_TOP_K} nearest neighbors."
            )
        return CardSections(
            subject=f"A static model from {settings['base_model']}",
            purpose=[
                "This model is for this domain only: it was trained only on the vocabulary of its corpus, and it "
                "ignores word order. On other text, expect it to be far worse than its teacher.",
                agreement_sentence,
            ],
            method=[
                "There is no transformer. A text's token embeddings are averaged and passed through one hidden layer. "
                "The embedding table was initialized from the teacher's input embeddings, and was trained with that "
                "layer to reproduce the teacher's embedding of each text of the corpus."
            ],
            method_name="embedding distillation",
            rows="texts",
            data=["Training used no labels, though the teacher may have been trained on some."],
            settings={
                "Teacher": settings["base_model"],
                "Head": f"{settings['hidden_units']:,} hidden units",
                "Learning rate of the table": settings["table_learning_rate"],
                "Token dropout": settings["token_dropout"],
            },
            limits=["Comparing this embedding table with the teacher's reveals which tokens occur in the corpus."],
            start="the teacher",
        )


def _get_input_embeddings(teacher: SentenceTransformer, model_name: str) -> Tensor:
    """Return the teacher's token embeddings [vocabulary_size, dimension] on the CPU."""
    input_module = teacher[0]
    if isinstance(input_module, Transformer):
        return input_module.model.get_input_embeddings().weight.cpu()
    if isinstance(input_module, StaticEmbedding):
        return input_module.embedding.weight.cpu()
    raise SimCSEError(f"--base-model {model_name} has no token embeddings to initialize from: choose another model")
