"""The column names that common datasets and exports use for each role, as `normalize_column_name` returns them."""

import re


def normalize_column_name(name: str) -> str:
    """Return a key that is equal for `Sentence 1` and `sentence_1`, and for `Ticket Subject` and `subject`."""
    prefix_regex = r"^\s*(ticket|issue|case|incident|e?mail|message|review|post)[\W_]*(?=[^\W_]{2})"
    unprefixed_name = re.sub(prefix_regex, "", name.casefold())
    return re.sub(r"[\W_]", "", unprefixed_name)


def _split_names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


TEXT_NAMES = _split_names("text texts sentence sentences")
BODY_NAMES = _split_names("""content contents body document passage utterance query question answer caption description
    message review response feedback tweet abstract nachricht beschreibung inhalt texte texto mensaje 内容 正文""")
COMMENT_NAMES = _split_names("comment comments note notes details remarks sent kommentar commentaire comentario 评论")
TITLE_NAMES = _split_names("""title subject shortdescription summary headline betreff titel objet titre asunto
    主题 标题""")
CONTENT_NAMES = TEXT_NAMES + BODY_NAMES + TITLE_NAMES

TOPIC_NAMES = _split_names("category categories intent topic tag tags queue kategorie catégorie categoría 类别")
CLASS_NAMES_BY_PRIORITY = (
    _split_names("labeltext labelname"),
    _split_names("label labels"),
    ("class", *TOPIC_NAMES),
    _split_names("type sentiment department team group"),
)

PRIMARY_ID_NAMES = _split_names("id docid documentid")
_OTHER_ID_NAMES = _split_names("number no nr ref reference ticket issue case pid uid uuid guid docno pk")
SECONDARY_ID_NAMES = ("key", *_OTHER_ID_NAMES)
ID_NAMES_BY_PRIORITY = (PRIMARY_ID_NAMES, ("key",), _OTHER_ID_NAMES)

PERSON_NAMES = _split_names("""name user author from to cc sender recipient requester reporter assignee agent owner
    email account customer client cust contact member employee company organization org kunde kunden""")
ORIGIN_NAMES = _split_names("source split subset genre lang language dataset domain year city country product")

_JOINED_PAIR_NAMES = _split_names("""anchor/positive premise/hypothesis sent0/sent1 sentence1/sentence2
    sentencea/sentenceb sent1/sent2 text1/text2 texta/textb s1/s2 question1/question2 query/positive query/pos
    query/passage query/document query/answer question/answer left/right anchor/positive1 query/positive1
    query/positivepassages question/positivectxs""")
PAIR_NAMES = [pair.split("/") for pair in _JOINED_PAIR_NAMES]
NEGATIVE_NAMES = _split_names("""negative hardneg hardnegative negatives hardnegatives neg negative1 negativepassages
    hardnegativectxs negativectxs""")
SCORE_NAMES = _split_names("score relatednessscore similarityscore goldscore similarity relatedness sim")
PAIR_LABEL_NAMES = SCORE_NAMES + _split_names("""goldlabel entailmentjudgment entailmentlabel label labels gold
    isduplicate duplicate match ismatch similar relevance relevant""")

IMAGE_NAMES = _split_names("image filename imagepath filepath img file path")
CAPTION_NAMES = _split_names("caption captions text sentence description")

# Unlike Question, Positive or Feedback, these are rarely the value of a cell.
UNAMBIGUOUS_NAMES = frozenset(
    TEXT_NAMES
    + PRIMARY_ID_NAMES
    + SCORE_NAMES
    + _split_names("label name subject body description anchor premise sentence1")
)
KNOWN_NAMES = UNAMBIGUOUS_NAMES.union(
    BODY_NAMES,
    COMMENT_NAMES,
    TITLE_NAMES,
    *CLASS_NAMES_BY_PRIORITY,
    *PAIR_NAMES,
    NEGATIVE_NAMES,
    PAIR_LABEL_NAMES,
    IMAGE_NAMES,
    CAPTION_NAMES,
)
