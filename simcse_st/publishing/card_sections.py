"""The method-specific content of a model card."""

from dataclasses import dataclass, field

DEFAULT_USAGE_EXAMPLE = """\
embeddings = model.encode(["The parcel has not arrived.", "My delivery is late.", "Pandas eat bamboo."])
print(model.similarity(embeddings, embeddings))"""


@dataclass(frozen=True, kw_only=True)
class CardSections:
    """A training method's description of a run, for the model card and the command-line summary.

    Templates read it as `words`, so users' templates depend on the field names. All fields except `usage` and `papers`
    are plain text, which the card escapes.

    Attributes:
        subject: A noun phrase for the model, such as "Sentence embeddings from bert-base".
        purpose: Sentences on the intended use and on expected regressions. The summary also prints them.
        method: Paragraphs that describe the training method.
        method_name: The phrase that follows "trained with".
        papers: URLs by paper title.
        rows: A plural noun for the training rows.
        data: Bullet points on the training data, starting with the use of labels.
        pooling: The pooling mode under the keys "training" and "inference".
        settings: Rows of the hyperparameter table, in addition to those of every run.
        limits: Bullet points for the section on limitations.
        start: A description of the base model, against which the trained model is scored.
        hub_task: The Hub's pipeline tag.
        usage: Python code that follows the line that loads `model`.
        measuring_advice: How to measure a model that has no score, if not with labeled texts or scored pairs.
    """

    subject: str
    purpose: list[str] = field(default_factory=list)
    method: list[str]
    method_name: str = "a custom method"
    papers: dict[str, str] = field(default_factory=dict)
    rows: str = "sentences"
    data: list[str] = field(default_factory=list)
    pooling: dict[str, str] = field(default_factory=dict)
    settings: dict[str, object] = field(default_factory=dict)
    limits: list[str] = field(default_factory=list)
    start: str = "the checkpoint as sentence-transformers loads it, with mean pooling unless it has a pooling module"
    hub_task: str = "sentence-similarity"
    usage: str = DEFAULT_USAGE_EXAMPLE
    measuring_advice: str = ""
