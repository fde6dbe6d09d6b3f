"""Splitting of documents that exceed a model's maximum sequence length into overlapping chunks."""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import islice, pairwise

from semantic_text_splitter import TextSplitter
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from simcse_st.encoding.bulk_encoder import BulkEncoder
from simcse_st.errors import SimCSEError
from simcse_st.modules.towers import get_text_route
from simcse_st.retrieval.outline import MIN_PIECE_LENGTH, Outline
from simcse_st.retrieval.store.database import Span

_DEFAULT_MAX_SEQ_LENGTH = 256  # for a model with no limit: one embedding of a very long document retrieves poorly
_MAX_OVERLAP_FRACTION = 0.25  # so that a sentence near a chunk boundary keeps some of its context
_MIN_PARAGRAPH_TOKEN_COUNT = 32  # a shorter paragraph, such as a heading, is merged with the next
_MAX_SPECIAL_TOKEN_COUNT = 8
_WINDOW_CHARACTERS_PER_TOKEN = 32  # a window then holds about seven chunks of English
_CONTEXT_WORD_COUNT = 32  # added to a stray line that no adjacent chunk has room for
_MAX_CONTEXT_LENGTH = 2000
_WORD_PATTERN = re.compile(r"\S{1,30}")  # bounded, for the scripts that are written without spaces
_BLANK_LINE_PATTERN = re.compile(r"\n\s*\n")


class TextChunker:
    """Splits texts into chunks that fit a model's maximum sequence length with its document prompt and special tokens.

    Args:
        model: The model that encodes the chunks. It needs a fast tokenizer only if a text may exceed the limit.
    """

    def __init__(self, model: SentenceTransformer) -> None:
        route = get_text_route(model, "document")
        input_module = model[0]
        if route in getattr(input_module, "sub_modules", ()):
            input_module = input_module.sub_modules[route][0]
        self._input_module = input_module
        self._prompt = BulkEncoder(model, "fp32", route).prompt
        max_seq_length = getattr(input_module, "max_seq_length", None) or math.inf
        self._max_seq_length = int(max_seq_length) if max_seq_length < 2**31 else _DEFAULT_MAX_SEQ_LENGTH

    def compute_spans(self, text: str) -> Sequence[Span]:
        """Split a text at headings, and a long section at paragraphs, or else at sentences or words.

        Args:
            text: A document.

        Returns:
            The sorted (start, stop) character offsets of the chunks. A text that fits the model is one chunk.
        """
        if self._fits_model(text):
            return ((0, len(text)),)
        outline = Outline(text)
        spans: set[Span] = set()
        for offset, section_stop in pairwise(outline.list_section_bounds()):
            section_spans = self._split_section(text[offset:section_stop])
            section_spans = [(offset + start, offset + stop) for start, stop in section_spans]
            section_spans = self._merge_stray_spans(text, outline, section_spans)
            for span in section_spans:
                is_stray = len(section_spans) > 1 and outline.is_stray(*span, MIN_PIECE_LENGTH)
                spans.add(self._widen_span(text, span, section_stop) if is_stray else span)
        # Front matter that is too long to share a chunk with the body is left out, unless there is nothing else.
        return _drop_nested_spans({span for span in spans if span[1] > outline.front_matter_length} or spans)

    def _fits_model(self, text: str) -> bool:
        if not self._may_exceed_max_length(text):
            return True
        if len(text) > _WINDOW_CHARACTERS_PER_TOKEN * self._max_chunk_token_count:
            return False
        return len(self._tokenizer.encode(text, add_special_tokens=False)) <= self._max_chunk_token_count

    def _merge_stray_spans(self, text: str, outline: Outline, spans: list[Span]) -> list[Span]:
        """Join each stray span to an adjacent one, if the result fits the model."""
        merged_spans = spans[:1]
        for span in spans[1:]:
            previous_span = merged_spans[-1]
            union = (previous_span[0], max(previous_span[1], span[1]))
            has_stray = any(outline.is_stray(*piece, MIN_PIECE_LENGTH) for piece in (previous_span, span))
            if has_stray and self._fits_model(text[slice(*union)]):
                merged_spans[-1] = union
            else:
                merged_spans.append(span)
        return merged_spans

    def _widen_span(self, text: str, span: Span, section_stop: int) -> Span:
        """Extend a stray span over the words that follow it or, at the end of a section, over those before it."""
        start, stop = span
        following_text = text[stop : min(section_stop, stop + _MAX_CONTEXT_LENGTH)]
        is_last = not following_text.strip()
        context = text[max(0, start - _MAX_CONTEXT_LENGTH) : start][::-1] if is_last else following_text
        word_stops = [word.end() for word in islice(_WORD_PATTERN.finditer(context), _CONTEXT_WORD_COUNT)]
        for length in word_stops[::-8]:
            wider_span = (start - length, stop) if is_last else (start, stop + length)
            if self._fits_model(text[slice(*wider_span)]):
                return wider_span
        return span

    def _split_section(self, text: str) -> list[Span]:
        chunks = self._split_in_windows(text)
        if len(chunks) < 2:
            chunk_start, chunk = chunks[0] if chunks else (0, "")
            return [(chunk_start, chunk_start + len(chunk))]
        chunk_spans = set()
        for chunk_start, chunk in chunks:
            # A paragraph is retrieved more reliably by its own embedding than by one that includes its neighbors.
            has_paragraphs = _BLANK_LINE_PATTERN.search(chunk)
            paragraphs = self._paragraph_splitter.chunk_indices(chunk) if has_paragraphs else [(0, chunk)]
            for offset, paragraph in paragraphs:
                start = chunk_start + offset
                chunk_spans.add((start, start + len(paragraph)))
        return sorted(chunk_spans)

    def _split_in_windows(self, text: str) -> list[tuple[int, str]]:
        """Return the (offset, text) of each chunk, in time linear in the length of `text`.

        For each chunk, TextSplitter tokenizes up to the end of the current sentence or line, which is quadratic in
        a long line. So it gets windows of bounded length.
        """
        window_length = _WINDOW_CHARACTERS_PER_TOKEN * self._max_chunk_token_count
        chunks: list[tuple[int, str]] = []
        start = 0
        while start < len(text):
            stop = start + window_length
            window_chunks = [
                (start + offset, chunk) for offset, chunk in self._text_splitter.chunk_indices(text[start:stop])
            ]
            if stop < len(text) and window_chunks and window_chunks[-1][0] > start:
                # The window may have truncated its last chunk, so the next window starts with that chunk.
                stop, _ = window_chunks.pop()
            chunks += window_chunks
            start = stop
        return chunks

    def _may_exceed_max_length(self, text: str) -> bool:
        """Bound the token count by the byte count, so that most short texts are not tokenized."""
        byte_count = len((self._prompt + text).encode(errors="replace"))
        return byte_count + _MAX_SPECIAL_TOKEN_COUNT > self._max_seq_length

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """A copy of the model's tokenizer, with truncation and padding disabled."""
        model_tokenizer = getattr(self._input_module, "tokenizer", None)
        backend_tokenizer = getattr(model_tokenizer, "backend_tokenizer", model_tokenizer)
        if not isinstance(backend_tokenizer, Tokenizer):
            raise SimCSEError(
                "chunking long texts requires a model with a fast tokenizer, "
                f"but the model's tokenizer is {type(model_tokenizer).__name__}"
            )
        tokenizer = Tokenizer.from_str(backend_tokenizer.to_str())
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _max_chunk_token_count(self) -> int:
        return max(1, self._max_seq_length - len(self._tokenizer.encode(self._prompt)))

    @cached_property
    def _text_splitter(self) -> TextSplitter:
        overlap_token_count = int(_MAX_OVERLAP_FRACTION * self._max_chunk_token_count)
        return TextSplitter.from_huggingface_tokenizer(
            self._tokenizer, self._max_chunk_token_count, overlap_token_count
        )

    @cached_property
    def _paragraph_splitter(self) -> TextSplitter:
        min_token_count = min(_MIN_PARAGRAPH_TOKEN_COUNT, self._max_chunk_token_count)
        return TextSplitter.from_huggingface_tokenizer(self._tokenizer, (min_token_count, self._max_chunk_token_count))


def _drop_nested_spans(spans: set[Span]) -> list[Span]:
    """Sort spans, without those inside another. The overlap of chunks leaves such copies of paragraphs."""
    outer_spans: list[Span] = []
    for span in sorted(spans, key=lambda span: (span[0], -span[1])):
        if not outer_spans or span[1] > outer_spans[-1][1]:
            outer_spans.append(span)
    return outer_spans
