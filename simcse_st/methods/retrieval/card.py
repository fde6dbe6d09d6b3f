"""The description of a retrieval run, for its model card and its summary."""

from simcse_st.evaluation.retrieval import MIN_SUBSET_SIZE
from simcse_st.methods.extensions import describe_extensions
from simcse_st.publishing.card_sections import CardSections
from simcse_st.runs import Run

_USAGE_EXAMPLE = """\
queries = model.encode_query(["When will my parcel arrive?"])
documents = model.encode_document(["Delivery takes three working days.", "Pandas eat bamboo."])
print(model.similarity(queries, documents))"""


def describe_retrieval_run(run: Run) -> CardSections:
    """Build the method's sections of the card from the run record."""
    settings = run.settings
    fields = run.model_extra or {}
    has_query_tower = settings["towers"] == "query"
    papers = {"WiSE-FT (Wortsman et al., 2022)": "https://arxiv.org/abs/2109.01903"}
    method = [_describe_objective(run), "The exported weights are a weighted mean of the trained and the base weights."]
    if settings["matryoshka_dimensions"]:
        method.append(
            "A fixed rotation sorts the embedding's components by their energy over the corpus, and the loss was also "
            "applied to each Matryoshka prefix. Load the model with truncate_dim to use one."
        )
        papers["Matryoshka (Kusupati et al., 2022)"] = "https://arxiv.org/abs/2205.13147"
    limits = ["The model was trained for one corpus. On other documents, expect no gain over the base model."]
    if has_query_tower and not run.kept_start:
        limits.append("It has two encoders, so call encode_query for queries: encode treats every text as a document.")
    return CardSections(
        subject=f"A retrieval model from {settings['base_model']}",
        purpose=[_describe_stored_embeddings(run), *_describe_missing_evidence(run)],
        method=method,
        method_name="a softmax over the frozen corpus" if has_query_tower else "hard negatives",
        papers=papers,
        rows="queries" if fields["has_queries"] else "documents",
        data=[
            "Labels were used, as the relevant documents of each query."
            if fields["has_queries"]
            else "Training used no labels.",
            f"The corpus had {fields['document_count']:,} documents, in {fields['passage_count']:,} passages. It "
            "includes the documents of the validation and test queries.",
        ],
        settings={
            "Base model": settings["base_model"],
            "Towers": settings["towers"],
            "Temperature": settings["temperature"],
            "Weight of the base model": 1 if run.kept_start else fields["base_weight"],
            "Epochs": f"{fields['epoch_count']:.1f} ({run.steps:,} steps)",
            **describe_extensions(settings),
        },
        limits=limits,
        usage=_USAGE_EXAMPLE,
        measuring_advice="To measure it, list questions with the id of each one's document, in the columns question "
        "and document, and give that file to simcse-st evaluate as --data, with the documents as --corpus.",
    )


def _describe_objective(run: Run) -> str:
    settings = run.settings
    if settings["towers"] == "shared":
        if settings["teacher"]:
            return f"One encoder learned the scores that {settings['teacher']} gave to positives and hard negatives."
        return (
            "One encoder was trained to rank each query's positive above its hard negatives, with the data's teacher "
            "scores if it has them, and otherwise with in-batch negatives."
        )
    description = (
        "The document encoder is the frozen base model. The query encoder was trained with a softmax over the whole "
        "corpus. Spans of the documents served as pseudo-queries, whose targets came from hybrid search."
    )
    if (run.model_extra or {})["has_queries"]:
        description += " They were mixed with the labeled queries."
    return description


def _describe_stored_embeddings(run: Run) -> str:
    if run.settings["towers"] == "query" and not run.settings["matryoshka_dimensions"]:
        return "Document embeddings from the base model stay valid: you need not embed your documents again."
    return "Document embeddings from the base model are not valid for this model: embed your documents again."


def _describe_missing_evidence(run: Run) -> list[str]:
    if not (run.model_extra or {})["has_queries"]:
        return [] if run.verdict_splits else ["Training had no queries, so no gain is claimed."]
    if run.test and run.test.reported and not run.test.subsets:
        return [
            f"Fewer than {MIN_SUBSET_SIZE} test queries have only documents that no training query pointed to, so the "
            "gain on such documents is unknown, and is probably smaller."
        ]
    return []
