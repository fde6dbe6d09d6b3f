"""Tokenization of passages and queries into hashed terms for BM25 keyword search.

A passage is stemmed in its own language, and each language has its own terms. A query is too short for language
detection, so each of its words is looked up in every language of its script.
"""

import hashlib
import unicodedata
from functools import lru_cache
from itertools import chain, pairwise

import regex

from simcse_st.retrieval.stemming import (
    ENGLISH,
    detect_languages,
    get_candidate_languages,
    get_stemmer_version,
    stem_word,
)

TERMS_REVISION = 2  # increment it whenever the terms of any passage change

# Alternative terms, of which a passage needs any one. The first, in the script's default language, identifies it.
QueryKeyword = tuple[str, ...]
# (unspaced_run, word), of which exactly one is not empty. An unspaced run is in a script that has no word spacing.
_Token = tuple[str, str]

_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar")
_UNSPACED_CHARACTER = r"[[\w--\d]&&[" + "".join(rf"\p{{{script}}}" for script in _UNSPACED_SCRIPTS) + "ー]]"
_SYMBOL_NAME = r"[A-Za-z](?:\+\+|#)(?![A-Za-z])"  # C++, C# and F#
_WORD_PART = rf"(?:{_SYMBOL_NAME}|[\w--_--{_UNSPACED_CHARACTER}]+)"
_TOKEN_PATTERN = regex.compile(rf"({_UNSPACED_CHARACTER}+)|({_WORD_PART}(?:[-_.]{_WORD_PART})*)", regex.V1)
_SEPARATOR_PATTERN = regex.compile(r"[-_.]")
# A separator between digits is significant: 1.25 is not 12.5.
_OPTIONAL_SEPARATOR_PATTERN = regex.compile(r"(?<!\d)[-_.]|[-_.](?!\d)")
_INVISIBLE_PATTERN = regex.compile(r"\p{Default_Ignorable_Code_Point}")  # soft hyphens, joiners, direction marks
# Combining accents, Hebrew points, Arabic vowel marks, and the tatweel that stretches an Arabic word.
_DIACRITIC_PATTERN = regex.compile(r"[\u0300-\u036f\u0640[\p{Mn}&&[\u0591-\u05c7\u0610-\u06ed]]]", regex.V1)
# Unicode does not decompose these, but users type the replacements for them.
_BASE_LETTERS = str.maketrans(
    dict(zip("łıøđðħŧəٱىیکة", "lioddhteاييكه", strict=True)) | {"æ": "ae", "œ": "oe", "þ": "th"}
)
_DIGIT_PATTERN = regex.compile(r"\d")
_HAN_PATTERN = regex.compile(r"\p{Han}")
# E42, 404, ERR_RESET and C#, but not 7am or 3rd
_IDENTIFIER_PATTERN = regex.compile(r"(?=...)\p{L}\D*\d|(?:\D*\d){3}|.*[_+#]")
# These are frequent in questions and rare in documents, so IDF would overestimate their importance.
_QUERY_STOP_WORDS = frozenset(
    regex.findall(
        r"\w+",
        """what which who whom whose when where why how there any anyone anything some someone something
        i me my we us our you your am is are was were be been do does did have has had
        can could will would shall should may might must a an the""",
    )
)


def get_terms_version() -> str:
    """Identify the code and libraries that determine a passage's terms.

    Removal recomputes a row's terms, so an index that was written under another version must rebuild its keywords
    before it is changed.

    Returns:
        A string to store with the keywords and to compare for equality.
    """
    return f"{TERMS_REVISION}, Snowball {get_stemmer_version()}, Unicode {unicodedata.unidata_version}"


def compute_passage_terms(text: str) -> list[str]:
    """Compute the terms under which a passage is indexed.

    SQLite receives only hashes, so no text is ever parsed as FTS5 query syntax.

    Args:
        text: A passage.

    Returns:
        The hexadecimal hashes of the passage's keywords, in order and with repetitions.
    """
    tokens = _tokenize_text(text)
    distinct_words = {word for _, word in tokens}
    languages = detect_languages(chain.from_iterable(map(_split_word, distinct_words)))
    passage_terms: list[str] = []
    for unspaced_run, word in tokens:
        passage_terms += _hash_unspaced_run(unspaced_run) if unspaced_run else _hash_passage_word(word, languages)
    return passage_terms


def extract_query_keywords(query: str) -> list[QueryKeyword]:
    """Return the distinct keywords of `query`. Stop words are omitted unless it has no other words."""
    keywords: list[QueryKeyword] = []
    for unspaced_run, word in _tokenize_query(query):
        if unspaced_run:
            keywords += _hash_query_run(unspaced_run)
        else:
            # A compound word contributes its parts. Only an identifier also contributes the whole.
            keywords += [_hash_query_word(part) for part in _SEPARATOR_PATTERN.split(word)]
    merged_keywords: dict[str, QueryKeyword] = {}
    for keyword in chain(keywords, *extract_query_identifiers(query)):
        # "cell" and "cells" are one keyword, although some languages give them different stems.
        primary_term = keyword[0]
        alternative_terms = merged_keywords.get(primary_term, ()) + keyword
        merged_keywords[primary_term] = tuple(dict.fromkeys(alternative_terms))
    return list(merged_keywords.values())


def extract_query_identifiers(query: str) -> list[tuple[QueryKeyword, ...]]:
    """Find the identifiers in a query, which are useful only as exact matches.

    An identifier is a word with digits, underscores or symbols, an upper-case word in a query that is not all upper
    case, or the query's only word.

    Args:
        query: The search query.

    Returns:
        The keywords of each distinct identifier.
    """
    tokens = _tokenize_query(query)
    identifiers = []
    if len(tokens) == 1:
        unspaced_run, word = tokens[0]
        identifiers.append(_hash_query_run(unspaced_run) if unspaced_run else (_hash_query_word(word),))
    for _, word in tokens:
        for part in (word, *_SEPARATOR_PATTERN.split(word)):
            is_acronym = len(part) > 3 and part.isupper() and not query.isupper()
            if is_acronym or _IDENTIFIER_PATTERN.match(part):
                identifiers.append((_hash_query_word(part),))
    return list(dict.fromkeys(identifiers))


def _tokenize_query(query: str) -> list[_Token]:
    """Return the tokens of `query` that are not stop words, or all tokens if none would remain."""
    tokens = _tokenize_text(query)
    content_tokens = [(unspaced_run, word) for unspaced_run, word in tokens if word.casefold() not in _QUERY_STOP_WORDS]
    return content_tokens or tokens


def _tokenize_text(text: str) -> list[_Token]:
    """Normalize and tokenize `text`. Precomposed accents are preserved, because the stemmers need them."""
    if not text.isascii():
        # regex may support a newer Unicode version than `get_terms_version` records, so the characters that are
        # unassigned in Python's version are replaced with spaces.
        unassigned = {ord(character): " " for character in set(text) if unicodedata.category(character) == "Cn"}
        if unassigned:
            text = text.translate(unassigned)
        text = unicodedata.normalize("NFKC", _INVISIBLE_PATTERN.sub("", text))
        text = _DIACRITIC_PATTERN.sub("", text).replace("♯", "#")
    return _TOKEN_PATTERN.findall(text)


def _hash_unspaced_run(unspaced_run: str) -> list[str]:
    """Hash each character bigram, since word boundaries are unknown, and also each Han character."""
    bigrams = [first + second for first, second in pairwise(unspaced_run)]
    keywords = bigrams + _HAN_PATTERN.findall(unspaced_run) if bigrams else [unspaced_run]
    return [_hash_keyword(keyword) for keyword in keywords]


def _hash_query_run(unspaced_run: str) -> tuple[QueryKeyword, ...]:
    return tuple((term,) for term in _hash_unspaced_run(unspaced_run))


@lru_cache(2**17)
def _split_word(word: str) -> tuple[str, ...]:
    """Return a word's case-folded parts and then, if there are several, the whole: ERR-42 is also found as ERR42."""
    word = _DIACRITIC_PATTERN.sub("", word.casefold())  # İ folds to i and a combining dot
    parts = _SEPARATOR_PATTERN.split(word)
    return (*parts, _OPTIONAL_SEPARATOR_PATTERN.sub("", word)) if len(parts) > 1 else (word,)


@lru_cache(2**17)
def _hash_passage_word(word: str, languages: frozenset[str]) -> tuple[str, ...]:
    word_terms: list[str] = []
    for part in _split_word(word):
        candidate_languages = get_candidate_languages(part)
        detected_languages = [language for language in candidate_languages if language in languages]
        word_terms += _hash_stems(part, tuple(detected_languages) or candidate_languages[:1])
    return tuple(word_terms)


@lru_cache(2**12)
def _hash_query_word(word: str) -> QueryKeyword:
    whole_word = _split_word(word)[-1]
    return _hash_stems(whole_word, get_candidate_languages(whole_word))


def _hash_stems(word: str, languages: tuple[str, ...]) -> tuple[str, ...]:
    """Return the distinct terms of `word` in `languages`, or its unstemmed term if there are no languages."""
    unaccented_word = _remove_accents(word)
    keywords = []
    for language in languages:
        if language == ENGLISH:
            keywords.append(stem_word(unaccented_word, language))
        else:
            # A stemmer needs the accents to recognize a suffix, but a query that omits them must match too.
            for spelling in (word, unaccented_word):
                stem = _remove_accents(stem_word(spelling, language))
                keywords.append(f"{language}:{stem}")
    return tuple(_hash_keyword(keyword) for keyword in dict.fromkeys(keywords or [unaccented_word]))


def _remove_accents(word: str) -> str:
    if word.isascii():
        return word
    word = _DIACRITIC_PATTERN.sub("", unicodedata.normalize("NFD", word))
    word = _DIGIT_PATTERN.sub(lambda match: str(unicodedata.digit(match[0], 0)), word)
    return unicodedata.normalize("NFC", word).translate(_BASE_LETTERS)


@lru_cache(2**17)
def _hash_keyword(keyword: str) -> str:
    return hashlib.blake2b(keyword.encode(), digest_size=8).hexdigest()
