"""The template variables and YAML metadata of a model card. No language or license is inferred for a user's data."""

from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from simcse_st.publishing.card_sections import CardSections
from simcse_st.recipes import SNLI, STSB, resolve_method_class
from simcse_st.runs import DataInfo, Run

HUB_TAG = "simcse-st"
PLACEHOLDER_REPO_ID = "sentence_transformers_model_id"  # `SentenceTransformer.push_to_hub` substitutes the real id

_ENGLISH_DATASET_NAMES = {
    SNLI: "SNLI",
    STSB: "STS-B",
    "sentence-transformers/wiki1m-for-simcse": "SimCSE's Wikipedia sample",
    "sentence-transformers/nli-for-simcse": "SimCSE's NLI triplets",
}
_APACHE_LICENSED_MODELS = ("google-bert/bert-base-uncased", "distilbert/distilbert-base-uncased")


def format_dataset_name(dataset: DataInfo) -> str:
    """Return the display name of a dataset. Templates call this function as `data_name`."""
    if dataset.origin == "bundled":
        return f"the simcse_st demo's {dataset.name}"
    return _ENGLISH_DATASET_NAMES.get(dataset.hub_id or "", dataset.name)


def build_card_sections(run: Run) -> CardSections:
    """Get the description of `run` from the training method of its recipe."""
    return resolve_method_class(run.recipe).describe_run(run)


def build_card_context(run: Run, repo_id: str, sections: CardSections) -> dict[str, Any]:
    """Build the template variables that are escaped when they are rendered.

    Args:
        run: The run record.
        repo_id: The target repository, or `PLACEHOLDER_REPO_ID`.
        sections: The method's description of the run.

    Returns:
        Values by variable name. The names are documented, and users' templates depend on them.
    """
    settings = run.settings
    train_data = run.train_data
    is_default_data = train_data.origin == "bundled" or train_data.hub_id == SNLI
    is_apache = is_default_data and run.base_model_id in _APACHE_LICENSED_MODELS and not settings.get("teachers")
    is_english = is_default_data or train_data.hub_id in _ENGLISH_DATASET_NAMES
    pooling = dict(sections.pooling)
    if run.kept_start:
        pooling["inference"] = "the base model's"
    metrics_by_name = {split.trained.metric.name: split.trained.metric for _, split in run.reported}
    return {
        "run": run,
        "settings": settings,
        "repo": repo_id,
        "model_name": _choose_model_name(run, repo_id),
        "train_name": settings["data_name"] or format_dataset_name(train_data),
        "is_snli": train_data.hub_id == SNLI or (settings["data_name"] or "").upper() == "SNLI",
        "splits": {role: split for role, split in run.reported if role != "later"},
        "data_name": format_dataset_name,
        "words": sections,
        "pooling": pooling,
        "metrics": list(metrics_by_name.values()),
        "languages": list(settings["language"]) or (["en"] if is_english else []),
        "license": settings["license"] or ("apache-2.0" if is_apache else None),
    }


def _choose_model_name(run: Run, repo_id: str) -> str:
    if repo_id != PLACEHOLDER_REPO_ID:
        return repo_id.rpartition("/")[2]
    base_name = (run.base_model_id or run.settings["base_model"]).rpartition("/")[2]
    return base_name if run.kept_start else f"{base_name}-{run.recipe}"


def render_card_metadata(context: dict[str, Any]) -> str:
    """Render the YAML front matter of a model card.

    Args:
        context: The result of `build_card_context`.

    Returns:
        The YAML without its `---` delimiters. Scores on the validation set are omitted, since it chose the checkpoint.
    """
    run: Run = context["run"]
    pipeline_tag = context["words"].hub_task
    eval_results = [
        EvalResult(
            task_type=split.trained.metric.hub_task,
            dataset_type=split.data.hub_id or "custom",
            dataset_name=format_dataset_name(split.data),
            dataset_split=split.data.split or role,
            metric_type=split.trained.metric.hub_name or split.trained.metric.name,
            metric_name=f"{split.trained.metric.title}, {role}",
            metric_value=round(split.trained.headline, 2),
        )
        for role, split in run.reported
        if not (run.dev and split.data.sha256 == run.dev.data.sha256)
    ]
    card_data = ModelCardData(
        library_name="sentence-transformers",
        pipeline_tag=pipeline_tag,
        tags=["sentence-transformers", pipeline_tag, "feature-extraction", HUB_TAG],
        language=context["languages"] or None,
        license=context["license"],
        base_model=run.base_model_id,
        datasets=[run.train_data.hub_id] if run.train_data.hub_id and not run.kept_start else None,
        model_name=f"simcse_st {run.recipe}" if eval_results else None,
        eval_results=eval_results or None,
    )
    return card_data.to_yaml("\n")
