"""The ways in which corpora name a language, or none."""

import re

_NONE = ("", "auto", "und", "unk", "unknown", "none")
#: The commonest languages that corpora give with three letters.
_TWO_LETTERS = {"eng": "en", "cmn": "zh", "zho": "zh", "spa": "es", "deu": "de", "fra": "fr", "ita": "it", "por": "pt"}
_TWO_LETTERS |= {"nld": "nl", "pol": "pl", "rus": "ru", "jpn": "ja", "kor": "ko", "ara": "ar", "hin": "hi", "tur": "tr"}


def known_language(language: str | None) -> str | None:
    """``language``, or None if it is a word such as ``auto`` or ``unknown``."""
    return None if str(language).strip().lower() in _NONE else language


def short_language(language: str | None) -> str:
    """A name or code in lower case and without its region, as ``de`` for ``de-AT`` and for ``deu``."""
    name = re.split("[-_ ]", str(language or "").strip().lower())[0]
    return _TWO_LETTERS.get(name, name)
