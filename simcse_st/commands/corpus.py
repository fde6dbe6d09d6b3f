"""The commands that analyze a corpus: cluster and deduplicate."""

import logging
from collections.abc import Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from simcse_st.choices import Precision, StockPooling
from simcse_st.commands.arguments import Location, Model, Positional, Texts
from simcse_st.errors import SimCSEError
from simcse_st.hub.scope import enter_hub_scope
from simcse_st.models.options import LoadOptions

if TYPE_CHECKING:
    from simcse_st.retrieval.document_loading import ModelLoader

logger = logging.getLogger(__name__)

_DEFAULT_DUPLICATE_THRESHOLD = 0.95


class ClusterAssignment(TypedDict):
    """The topic of one row.

    Attributes:
        id: The row's id.
        cluster: The topic's number, from 1, in descending order of the topics' numbers of distinct texts.
        keywords: The words that best distinguish the topic. Its rows share this list.
    """

    id: str
    cluster: int
    keywords: list[str]


class Duplicate(TypedDict):
    """A row that repeats an earlier one.

    Attributes:
        id: The row's id.
        duplicate_of: The id of its original, which is not itself a duplicate.
        score: The cosine of their embeddings.
    """

    id: str
    duplicate_of: str
    score: float


class _Corpus(NamedTuple):
    """Each row's id and its index into `distinct_texts`, which are in order of first occurrence."""

    ids: list[str]
    text_indices: list[int]
    distinct_texts: list[str]


@enter_hub_scope()
def cluster(
    model: Positional[Model],
    source: Positional[Texts],
    out: Location | None = None,
    *,
    cluster_count: int | None = None,
    columns: Sequence[str] = (),
    encoding: str | None = None,
    query_prompt: str | None = None,
    pooling: StockPooling | None = None,
    precision: Precision = "fp32",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> list[ClusterAssignment]:
    """Group texts into topics, and find each topic's keywords.

    Args:
        model: A run directory, a model directory or a Hub model id.
        source: A file, a Hub dataset, or a directory of texts.
        out: The .csv file to write, with each row's id, cluster and keywords.
        cluster_count: The number of topics. By default it is estimated from the texts.
        columns: The data's columns, as TEXT, ID TEXT or ID TITLE TEXT, if they are not detected by name.
        encoding: The file's character encoding, if it is not detected correctly.
        query_prompt: The prefix of each text, such as 'query: ' for e5.
        pooling: Override the model's pooling mode.
        precision: auto is half precision where that is fast.
        trust_remote_code: Allow the model's custom code to run.
        allow_pickle: Load weights that are stored as a pickle.

    Returns:
        The topic of each row that has a text, in the source's order.
    """
    from simcse_st.models.loading import load_model
    from simcse_st.retrieval.clustering import MAX_SAMPLE_SIZE
    from simcse_st.retrieval.topics import find_topics
    from simcse_st.retrieval.torch_backend import create_torch_encoder
    from simcse_st.storage.csv_output import CsvOutput

    if cluster_count is not None and not 1 <= cluster_count <= MAX_SAMPLE_SIZE:
        raise SimCSEError(f"--cluster-count {cluster_count} must be between 1 and {MAX_SAMPLE_SIZE}")
    output = CsvOutput(out, [source])
    options = LoadOptions(
        trust_remote_code=trust_remote_code, allow_pickle=allow_pickle, pooling=pooling, query_prompt=query_prompt
    )
    get_model = cache(partial(load_model, model, options))
    corpus = _read_corpus(source, get_model, columns, encoding)
    if cluster_count is not None and cluster_count > len(corpus.distinct_texts):
        raise SimCSEError(f"--cluster-count {cluster_count} exceeds the {len(corpus.distinct_texts)} distinct texts")
    encoder = create_torch_encoder(get_model(), precision, role=None if query_prompt is None else "query")
    embeddings = encoder(corpus.distinct_texts, normalize=True)
    topics, topic_indices = find_topics(corpus.distinct_texts, embeddings, cluster_count)
    assignments = [
        ClusterAssignment(id=row_id, cluster=topic_index + 1, keywords=topics[topic_index].keywords)
        for row_id, topic_index in zip(corpus.ids, topic_indices[corpus.text_indices].tolist(), strict=True)
    ]
    output.write_rows(["id", "cluster", "keywords"], assignments)
    return assignments


@enter_hub_scope()
def deduplicate(
    model: Positional[Model],
    source: Positional[Texts],
    out: Location | None = None,
    *,
    threshold: float | None = None,
    columns: Sequence[str] = (),
    encoding: str | None = None,
    document_prompt: str | None = None,
    pooling: StockPooling | None = None,
    precision: Precision = "fp32",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> list[Duplicate]:
    """Find the texts that nearly repeat an earlier one. The source is not changed.

    Args:
        model: A run directory, a model directory or a Hub model id.
        source: A file, a Hub dataset, or a directory of texts.
        out: The .csv file to write, with each duplicate's id, its original's id and their cosine.
        threshold: The minimum cosine of a duplicate with its original. The default is 0.95.
        columns: The data's columns, as TEXT, ID TEXT or ID TITLE TEXT, if they are not detected by name.
        encoding: The file's character encoding, if it is not detected correctly.
        document_prompt: The prefix of each text, such as 'passage: ' for e5.
        pooling: Override the model's pooling mode.
        precision: auto is half precision where that is fast.
        trust_remote_code: Allow the model's custom code to run.
        allow_pickle: Load weights that are stored as a pickle.

    Returns:
        The duplicates, in the source's order.
    """
    if threshold is not None and not 0 < threshold <= 1:
        raise SimCSEError(f"--threshold {threshold} must be a cosine above 0 and at most 1")

    from simcse_st.models.loading import load_model
    from simcse_st.retrieval.chunking import TextChunker
    from simcse_st.retrieval.duplicates import find_originals
    from simcse_st.retrieval.index_encoder import is_short_text_model
    from simcse_st.retrieval.torch_backend import create_torch_encoder
    from simcse_st.retrieval.whole_texts import embed_whole_texts
    from simcse_st.storage.csv_output import CsvOutput
    from simcse_st.tokenization.unknown_tokens import find_unrepresentable_texts

    output = CsvOutput(out, [source])
    options = LoadOptions(
        trust_remote_code=trust_remote_code, allow_pickle=allow_pickle, pooling=pooling, document_prompt=document_prompt
    )
    get_model = cache(partial(load_model, model, options))
    corpus = _read_corpus(source, get_model, columns, encoding)
    if threshold is None and is_short_text_model(get_model()):
        raise SimCSEError(
            "a model from adapt or static gives different texts of one topic a high cosine, so the default "
            f"--threshold {_DEFAULT_DUPLICATE_THRESHOLD} does not suit it: use its base model, or pass --threshold"
        )
    encoder = create_torch_encoder(get_model(), precision, role="document")
    embeddings = embed_whole_texts(corpus.distinct_texts, encoder, TextChunker(get_model()))
    if indices := find_unrepresentable_texts(get_model().tokenizer, corpus.distinct_texts):
        logger.warning(
            "%d texts have characters that the model cannot read, and match only exact copies.", len(indices)
        )
        embeddings[indices] = 0  # unrelated texts of unknown tokens would have equal embeddings
    original_indices, cosines = find_originals(embeddings, threshold or _DEFAULT_DUPLICATE_THRESHOLD)
    first_rows: dict[int, int] = {}
    duplicates = []
    for row, text_index in enumerate(corpus.text_indices):
        original_row = first_rows.setdefault(int(original_indices[text_index]), row)
        if original_row != row:
            score = float(cosines[text_index])
            duplicates.append(Duplicate(id=corpus.ids[row], duplicate_of=corpus.ids[original_row], score=score))
    output.write_rows(["id", "duplicate_of", "score"], duplicates)
    return duplicates


def _read_corpus(source: Texts, get_model: "ModelLoader", columns: Sequence[str], encoding: str | None) -> _Corpus:
    from simcse_st.retrieval.document_loading import load_documents

    documents = load_documents(source, get_model, columns, encoding)
    if documents.are_images:
        raise SimCSEError(f"source {source} contains images, but this command requires texts")
    if not len(documents.texts):
        raise SimCSEError("source is an empty list: pass at least one text")
    index_by_text: dict[str, int] = {}
    text_index_by_id: dict[str, int] = {}  # a repeated row is one row, or it would be listed as a duplicate of itself
    for row_id, text in zip(documents.ids[:], documents.texts[:], strict=True):
        text_index = index_by_text.setdefault(text, len(index_by_text))
        if text_index_by_id.setdefault(row_id, text_index) != text_index:
            raise SimCSEError(
                f"{source} gives the id {row_id[:100]!r} to different texts: number the rows with --columns none TEXT"
            )
    if repeat_count := len(documents.ids) - len(text_index_by_id):
        logger.info("Skipped %d rows that repeat both the id and the text of an earlier row.", repeat_count)
    return _Corpus(list(text_index_by_id), list(text_index_by_id.values()), list(index_by_text))
