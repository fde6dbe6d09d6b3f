"""The inference commands: encode, index, remove, search and classify."""

import io
import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from simcse_st.choices import Backend, Precision, StockPooling, Threshold
from simcse_st.commands.arguments import Location, Model, Positional, Reranker, Texts
from simcse_st.commands.backends import MAX_ONNX_TEXT_COUNT, load_onnx_model, load_onnx_query_encoder, should_use_onnx
from simcse_st.errors import SimCSEError
from simcse_st.hub.scope import enter_hub_scope
from simcse_st.models.options import LoadOptions


class CommandLineArgument(str):
    """An input of `classify` from the command line, where only its syntax can mark it as a path."""


if TYPE_CHECKING:
    import numpy as np
    from sentence_transformers import SentenceTransformer

    from simcse_st.encoding.protocol import EmbeddingModel
    from simcse_st.retrieval.classifier import Prediction
    from simcse_st.retrieval.index import Index
    from simcse_st.retrieval.ranking import Hit

    type ClassifyInputs = Location | Sequence[Location]
else:
    ClassifyInputs = Sequence[CommandLineArgument]  # the type to which the command line converts


@enter_hub_scope()
def encode(
    model: Positional[Model],
    source: Positional[Texts],
    out: Location | None = None,
    *,
    normalize: bool = False,
    role: Literal["query", "document"] | None = None,
    columns: Sequence[str] = (),
    encoding: str | None = None,
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    pooling: StockPooling | None = None,
    precision: Precision = "auto",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> "np.ndarray":
    """Compute an embedding for each text or image.

    Args:
        model: A run directory, a model directory or a Hub model id.
        source: A file, a Hub dataset, or a directory of texts or images.
        out: The .npy file to write. Each row's id goes into NAME.ids.jsonl beside it.
        normalize: Scale the embeddings to unit length.
        role: Encode the texts as queries or as documents, for a model that distinguishes them.
        columns: The data's columns, as TEXT, ID TEXT or ID TITLE TEXT, if they are not detected by name.
        encoding: The file's character encoding, if it is not detected correctly.
        query_prompt: The prefix of each query, such as 'query: ' for e5.
        document_prompt: The prefix of each document. Without --query-prompt, it implies --role document.
        pooling: Override the model's pooling mode.
        precision: auto is half precision where that is fast.
        trust_remote_code: Allow the model's custom code to run.
        allow_pickle: Load weights that are stored as a pickle.

    Returns:
        float32 embeddings of shape [row_count, dimension], memory-mapped if `out` is given.
    """
    import numpy as np

    from simcse_st.models.loading import load_model
    from simcse_st.retrieval.document_loading import load_documents
    from simcse_st.retrieval.embedding_file import EmbeddingFile
    from simcse_st.retrieval.torch_backend import create_torch_encoder

    if role is None and document_prompt is not None:
        if query_prompt is not None:
            raise SimCSEError(
                "--query-prompt and --document-prompt are both set: select one with --role query or document"
            )
        role = "document"
    output_file = None if out is None else EmbeddingFile(Path(out), [source])
    options = LoadOptions(
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
        pooling=pooling,
        query_prompt=query_prompt,
        document_prompt=document_prompt,
    )
    get_model = cache(partial(load_model, model, options))
    documents = load_documents(source, get_model, columns, encoding)
    if not len(documents.texts):
        raise SimCSEError("source is an empty list: pass at least one text to encode")
    if role is None and query_prompt is not None:
        role = "query"
    encoder = create_torch_encoder(get_model(), precision, role=role, are_images=documents.are_images)
    chunks = documents.iter_embeddings(encoder, normalize=normalize)
    if output_file is None:
        return np.concatenate(list(chunks))
    return output_file.write_embeddings(documents.ids, chunks)


@enter_hub_scope()
def index(
    model: Positional[Model],
    source: Positional[Texts],
    out: Location,
    *,
    update: bool = False,
    remove_missing: bool = False,
    keep_missing: bool = False,
    previous_source: Location | None = None,
    overwrite: bool = False,
    keep: Sequence[str] | None = None,
    columns: Sequence[str] = (),
    encoding: str | None = None,
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    pooling: StockPooling | None = None,
    precision: Precision = "fp32",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> "Index":
    """Create a search index, or add to one.

    Args:
        model: A run directory, a model directory or a Hub model id.
        source: A file, a Hub dataset, a directory of texts or images, or an index to embed again.
        out: The index's directory.
        update: Mirror the source: replace changed rows, and remove erased texts and deleted files.
        remove_missing: With --update, remove the rows that the source no longer has.
        keep_missing: With --update, keep the rows that the source no longer has.
        previous_source: The indexed file or directory of which the source is a newer export or a moved copy.
        overwrite: Replace the whole index.
        keep: Metadata columns to store, for hits and for --where. The index records them.
        columns: The data's columns, as TEXT, ID TEXT or ID TITLE TEXT. The index records them.
        encoding: The file's character encoding, if it is not detected correctly. The index records it.
        query_prompt: The prefix of each query, such as 'query: ' for e5. The index records it.
        document_prompt: The prefix of each document, such as 'passage: '. The index records it.
        pooling: Override the model's pooling mode. The index records it.
        precision: auto is half precision where that is fast.
        trust_remote_code: Allow the model's custom code to run.
        allow_pickle: Load weights that are stored as a pickle.

    Returns:
        The open index, whose `last_changes` lists the affected ids.
    """
    from simcse_st.retrieval.index import Index

    search_index = Index(
        out,
        model,
        query_prompt=query_prompt,
        document_prompt=document_prompt,
        pooling=pooling,
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
    )
    search_index.add_source(
        source,
        columns=columns,
        encoding=encoding,
        keep=keep,
        update=update,
        remove_missing=remove_missing,
        keep_missing=keep_missing,
        previous_source=previous_source,
        overwrite=overwrite,
        precision=precision,
    )
    return search_index


def remove(index: Positional[Location], ids: Positional[Sequence[str]]) -> int:
    """Remove documents from an index, and erase them from the disk.

    Args:
        index: The index's directory.
        ids: The documents' ids. If one of them is unknown, none is removed.

    Returns:
        The number of documents that were removed.
    """
    from simcse_st.retrieval.index import Index

    return Index(index).remove(ids)


@enter_hub_scope()
def search(
    index: Positional[Location],
    query: Positional[str | None] = None,
    *,
    mode: Literal["hybrid", "vectors", "keywords"] | None = None,
    where: Sequence[str] = (),
    top_k: int = 10,
    passages: bool = False,
    reranker: Reranker | None = None,
    model: Model | None = None,
    backend: Backend = "auto",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> "list[Hit] | Iterator[list[Hit]]":
    """Find the documents of an index that best match a query.

    Args:
        index: The index's directory.
        query: Any text. Without it, each line of standard input is a query, and is answered immediately.
        mode: The ranking method. The default is hybrid for texts, and vectors for images.
        where: Filters such as status=open, 'created>=2024-06-01' or 'path=guides/*'. All must match.
        top_k: The maximum number of hits.
        passages: Return the best passages, with their offsets and headings, instead of the best documents.
        reranker: A cross-encoder that reorders the best 100.
        model: A copy of the index's model, if that has moved. The index records the new location.
        backend: auto uses ONNX Runtime if the onnx extra is installed, which starts faster than torch.
        trust_remote_code: Allow the model's custom code to run.
        allow_pickle: Load weights that are stored as a pickle.

    Returns:
        The hits, best first. Without `query`, an iterator of the hits for each line of standard input.
    """
    from simcse_st.retrieval.index import Index

    search_index = Index(index, model, trust_remote_code=trust_remote_code, allow_pickle=allow_pickle)
    permissions = LoadOptions(trust_remote_code=trust_remote_code, allow_pickle=allow_pickle)
    if should_use_onnx(backend, permissions) and model is None and reranker is None:
        search_index.set_query_encoder_loader(partial(load_onnx_query_encoder, search_index.directory))
    run_query = partial(search_index.search, top_k=top_k, mode=mode, where=where, reranker=reranker, passages=passages)
    if query is not None:
        return run_query(query)
    run_query("Ready?")  # load the model and validate the options before reading any input
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # an invalid byte must not abort the remaining queries
    return (run_query(line.strip()) if line.strip() else [] for line in sys.stdin)


@enter_hub_scope()
def classify(
    model: Positional[Model],
    inputs: Positional[ClassifyInputs],
    labels: Sequence[str] = (),
    *,
    examples: Location | None = None,
    threshold: Threshold = "none",
    out: Location | None = None,
    template: str | None = None,
    columns: Sequence[str] = (),
    example_columns: Sequence[str] = (),
    encoding: str | None = None,
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    pooling: StockPooling | None = None,
    backend: Backend = "auto",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> "list[Prediction]":
    """Classify texts or images, zero-shot from label names or few-shot from labeled examples.

    Args:
        model: A run directory, a model directory or a Hub model id.
        inputs: Each is a text, an image, a file of texts, or a directory/. In Python, only a Path names a file.
        labels: The labels' names, if there are no examples.
        examples: A file or Hub dataset of texts with their labels.
        threshold: Give no label below this score: a number, none, or auto to calibrate it from the examples.
        out: A .csv file to write, with each input's id, label, score and text.
        template: With --labels, a sentence with {} where the label goes, such as 'a drawing of {}'.
        columns: The inputs' columns, as TEXT, ID TEXT or ID TITLE TEXT, if they are not detected by name.
        example_columns: The examples' columns, as TEXT LABEL, if they are not detected by name.
        encoding: The files' character encoding, if it is not detected correctly.
        query_prompt: The prefix of each input and example, such as 'query: ' for e5.
        document_prompt: The prefix of each filled template.
        pooling: Override the model's pooling mode.
        backend: auto uses ONNX Runtime if the onnx extra is installed, which starts faster than torch.
        trust_remote_code: Allow the model's custom code to run.
        allow_pickle: Load weights that are stored as a pickle.

    Returns:
        The id, input, best label, best score and label scores of each text or image.
    """
    has_labels = len(labels) > 0
    has_examples = examples is not None
    if has_labels == has_examples:
        raise SimCSEError("pass either --labels or --examples, but not both")
    if examples is None and (isinstance(labels, str) or len(set(labels)) < 2):
        raise SimCSEError(f"--labels {labels!r} must list at least two different labels, separated by spaces")
    if template is not None and (examples is not None or "{}" not in template):
        raise SimCSEError(f"--template {template!r} requires --labels, and must contain {{}} as the label placeholder")
    if threshold == "auto" and examples is None:
        raise SimCSEError("--threshold auto requires --examples: with --labels, pass a number")

    from simcse_st.retrieval.classifier import create_zero_shot_scorer, predict_labels, validate_threshold
    from simcse_st.retrieval.classify_inputs import parse_command_line_input, parse_python_inputs
    from simcse_st.retrieval.document_loading import load_classification_input
    from simcse_st.retrieval.routing import Classifier, read_examples
    from simcse_st.storage.csv_output import CsvOutput

    validate_threshold(threshold)
    options = LoadOptions(
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
        pooling=pooling,
        query_prompt=query_prompt,
        document_prompt=document_prompt,
    )

    @cache
    def get_model() -> "SentenceTransformer":
        from simcse_st.models.loading import load_model

        return load_model(model, options)

    parsed_inputs = [
        parse_command_line_input(value) if isinstance(value, CommandLineArgument) else value
        for value in parse_python_inputs(inputs)
    ]
    output = CsvOutput(out, [examples, *(value for value in parsed_inputs if isinstance(value, Path))])
    documents = [
        load_classification_input(value, input_number, get_model, columns, encoding)
        for input_number, value in enumerate(parsed_inputs, 1)
    ]
    example_pairs = [] if examples is None else read_examples(examples, example_columns, encoding)
    text_count = len(example_pairs) + sum(len(group.texts) for group in documents)
    suits_onnx = text_count <= MAX_ONNX_TEXT_COUNT and not any(group.are_images for group in documents)
    embedding_model: EmbeddingModel | None = None
    if should_use_onnx(backend, options) and suits_onnx and isinstance(model, str | Path):
        embedding_model = load_onnx_model(model, options)
    if embedding_model is None:
        from simcse_st.retrieval.torch_backend import TorchModel

        embedding_model = TorchModel(get_model())
    if examples is None:
        scorer = create_zero_shot_scorer(
            embedding_model.create_encoder, embedding_model.similarity_fn_name, labels, template
        )
        predictions = predict_labels(documents, labels, scorer, None if isinstance(threshold, str) else threshold)
    else:
        classifier = Classifier(embedding_model, example_pairs, threshold=threshold)
        predictions = predict_labels(documents, classifier.labels, classifier.scorer, classifier.threshold)
    output.write_rows(["id", "label", "score", "input"], predictions)
    return predictions
