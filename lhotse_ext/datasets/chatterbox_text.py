"""Chatterbox's clean-up of a transcript."""

# The order matters, since each rule sees what the earlier ones wrote. Turbo leaves out those marked False.
_PUNCTUATION = (
    ("...", ", ", False),
    ("\N{HORIZONTAL ELLIPSIS}", ", ", True),
    (":", ",", True),
    (" - ", ", ", False),
    (";", ", ", False),
    (" ,", ",", True),
)
_PLAIN_MARKS = str.maketrans("\u2014\u2013\u201c\u201d\u2018\u2019", "--\"\"''")


def chatterbox_text(text: str, *, turbo: bool = False) -> str:
    """Clean ``text`` as Chatterbox does before synthesis, quirks included, so that training sees the same.

    Empty text stays empty, where Chatterbox would put in a sentence of its own.
    """
    if text[:1].islower():
        text = text[0].upper() + text[1:]
    text = " ".join(text.split())
    for old, new, in_turbo in _PUNCTUATION:
        if in_turbo or not turbo:
            text = text.replace(old, new)
    text = text.translate(_PLAIN_MARKS).rstrip(" ")
    if text and not text.endswith(tuple(".!?-,")):
        text += "."
    return text
