"""Stemming in the languages of Snowball, and detection of a passage's language.

The markers are part of the index format: after a change to them, increment `keywords.TERMS_REVISION`.
"""

import re
import threading
from collections import Counter
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

import apsw
import regex
import Stemmer

ENGLISH = "english"


class Language(NamedTuple):
    """A Snowball algorithm, and the markers by which its language is detected.

    Attributes:
        name: The name of the Snowball algorithm.
        script: The name of the Unicode script.
        function_words: Frequent words, separated by spaces. Foreign ones that are common in English are omitted.
        spelling_pattern: A regular expression for typical letters and affixes. The default matches nothing.
    """

    name: str
    script: str
    function_words: str = ""
    spelling_pattern: str = r"(?!)"


# Grouped by script. The first language of a script is its default, and an earlier language wins a tie.
_LANGUAGES = (
    Language(
        ENGLISH,
        "Latin",
        "the a an of and to in is are was were be been for with on at by from as or it its this that not no i my me we "
        "our you your have has had do does did can will would what why how when which there",
    ),
    Language(
        "german",
        "Latin",
        "der die das den dem des ein eine einen einem einer und oder ist sind wurde wurden wird werden nicht kein "
        "keine ich wir sie es mein meine meinen mit von zu zum zur im auf aus bei für nach noch habe haben kann bitte",
        r"[äöü]|(?:ung|heit|keit|schaft)en$|(?:heit|keit|schaft)$|\w{4}ung$",
    ),
    Language(
        "french",
        "Latin",
        "le la les un une des du de et ou est sont été pas ne je j nous vous il elle mon ma mes votre vos ce cette ces "
        "que qui dans pour sur avec au aux en à ai ont",
        r"[éèêàçœ]|eaux$",
    ),
    Language(
        "spanish",
        "Latin",
        "el la los las un una unos unas de del y es son está están fue han he no que en con por para mi mis su sus se "
        "me al lo pero muy cómo qué tengo puedo",
        r"[ñáíóú]|ciones$",
    ),
    Language(
        "portuguese",
        "Latin",
        "o os as um uma de do da dos das e é são está estão foi foram não que em no na nos nas com por para meu minha "
        "meus minhas seu sua se ao eu tenho",
        r"[ãõçáêíóú]",
    ),
    Language(
        "italian",
        "Latin",
        "il lo la gli le un una di del della dei delle e è sono non che in con per mio mia miei mie si da nel nella "
        "alla ho hanno stato stata questo",
        r"[àèìòù]|zion[ei]$",
    ),
    Language(
        "dutch",
        "Latin",
        "de het een en van is zijn niet geen ik wij mijn uw met voor op te dat die naar bij heb heeft wordt worden nog",
        r"(?:lijk|lijke|heid|heden|ingen)$",
    ),
    Language(
        "swedish",
        "Latin",
        "och att det en ett är inte jag vi min mitt mina har med för på till av som den",
        r"[åäö]|[aeo]rna$",
    ),
    Language(
        "danish", "Latin", "og at det en et er ikke jeg vi min mit mine har med for på til af som den blev", r"[åæø]"
    ),
    Language(
        "norwegian", "Latin", "og å det en et er ikke jeg vi min mitt mine har med for på til av som den ble", r"[åæø]"
    ),
    Language(
        "finnish",
        "Latin",
        "ja on ovat ei en ole oli että se minun mutta tai kun miten miksi olen tämä",
        r"[äö]|\w{3}(?:ssa|sta|lla)$",
    ),
    Language(
        "polish", "Latin", "i w z na do nie się jest są że to mój moja moje mam jak dla po od czy został", r"[ąćęłńśźż]"
    ),
    Language("czech", "Latin", "a v z na do se je jsou že to není můj moje mám jak pro jsem byl byla", r"[čěřšůýž]"),
    Language(
        "turkish",
        "Latin",
        "ve bir bu için ile değil çok ama ben benim var yok neden nasıl",
        r"[ıçğş]|(?:lar|ler)[ıi]n?$|[ıiuü]yor",
    ),
    Language("romanian", "Latin", "și şi în de la cu pe nu este sunt un o să meu mea pentru că fost", r"[ăâîșțţ]"),
    Language("hungarian", "Latin", "a az és nem egy hogy van volt meg nincs vagy még már", r"[őűáéö]"),
    Language("indonesian", "Latin", "yang dan di ke dari tidak saya ini itu untuk dengan sudah belum bisa", r"nya$"),
    Language("russian", "Cyrillic", "и что с как это", r"[ыэё]"),
    Language("ukrainian", "Cyrillic", "і що з як це та", r"[іїєґ]"),
    Language("serbian", "Cyrillic", "је су", r"[ђјљњћџ]"),
    Language("arabic", "Arabic", "في من على إلى لم لا", r"^ال|[ةيك]"),
    Language("persian", "Arabic", "در به از که را است", r"[پچژگکی]"),
    Language("hindi", "Devanagari", "है हैं में का की के नहीं"),
    Language("nepali", "Devanagari", "छ छन् मा र छैन मेरो", r"हरू"),
    Language("greek", "Greek"),
    Language("armenian", "Armenian"),
    Language("tamil", "Tamil"),
)
_FUNCTION_WORD_WEIGHT = 2
_SPELLING_WEIGHT = 1  # lower, since a spelling pattern also matches names and loanwords
_LANGUAGE_NAMES_BY_SCRIPT = {
    script: tuple(language.name for language in languages)
    for script, languages in groupby(_LANGUAGES, lambda language: language.script)
}
_SINGLE_SCRIPT_WORD_PATTERN = regex.compile(
    "|".join(rf"(?P<{script}>[\p{{{script}}}\p{{M}}--\d]+)" for script in _LANGUAGE_NAMES_BY_SCRIPT), regex.V1
)
_STEMMER_LOCK = threading.Lock()  # each stemmer has one internal buffer


def get_stemmer_version() -> str:
    """Return the version of the Snowball algorithms. Porter's algorithm, used for English, is frozen."""
    return str(Stemmer.version())


@lru_cache(2**17)
def get_candidate_languages(word: str) -> tuple[str, ...]:
    """List the languages that are written in a word's script.

    Args:
        word: A case-folded word.

    Returns:
        Language names, the script's default first. Empty if `word` has digits, or its script has no stemmer.
    """
    match = _SINGLE_SCRIPT_WORD_PATTERN.fullmatch(word)
    return _LANGUAGE_NAMES_BY_SCRIPT[str(match.lastgroup)] if match else ()


def detect_languages(words: Iterable[str]) -> frozenset[str]:
    """Choose one language for each script of a passage. The result depends on `words` alone.

    Args:
        words: The passage's case-folded words.

    Returns:
        The best-scoring language of each script that has a marker in `words`.
    """
    scores: Counter[str] = Counter()
    candidate_groups = set()
    for word in set(words):
        for language_name, weight in _match_markers(word):
            scores[language_name] += weight
            candidate_groups.add(get_candidate_languages(word))
    return frozenset(max(candidates, key=scores.__getitem__) for candidates in candidate_groups)


def stem_word(word: str, language: str) -> str:
    """Reduce a word to its stem.

    Args:
        word: A case-folded word.
        language: One of `get_candidate_languages(word)`.

    Returns:
        The stem, which is never empty.
    """
    with _STEMMER_LOCK:
        if language != ENGLISH:
            return str(_load_stemmer(language).stemWord(word)) or word
        if not word.isascii():
            return word
        porter_tokenizer = _load_porter_tokenizer()
        (stem,) = porter_tokenizer(
            word.encode(), apsw.FTS5_TOKENIZE_DOCUMENT, None, include_offsets=False, include_colocated=False
        )
        return str(stem)


@lru_cache(2**17)
def _match_markers(word: str) -> tuple[tuple[str, int], ...]:
    """Return (language name, weight) for each language of which `word` is a marker."""
    matches = []
    for language_name in get_candidate_languages(word):
        function_words, spelling_pattern = _compile_markers()[language_name]
        if word in function_words:
            matches.append((language_name, _FUNCTION_WORD_WEIGHT))
        elif spelling_pattern.search(word):
            matches.append((language_name, _SPELLING_WEIGHT))
    return tuple(matches)


@cache
def _compile_markers() -> dict[str, tuple[frozenset[str], re.Pattern[str]]]:
    """Return the function words and the spelling pattern by language name. Only passages need them, not queries."""
    return {
        language.name: (frozenset(language.function_words.split()), re.compile(language.spelling_pattern))
        for language in _LANGUAGES
    }


@cache
def _load_porter_tokenizer() -> apsw.FTS5Tokenizer:
    return apsw.Connection(":memory:").fts5_tokenizer("porter", ["ascii"])


@cache
def _load_stemmer(language: str) -> Stemmer.Stemmer:
    return Stemmer.Stemmer(language, 0)  # cache size 0: the callers cache whole terms
