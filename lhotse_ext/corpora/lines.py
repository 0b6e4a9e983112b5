"""A text file's lines, whatever its encoding and line ends, and the values in them as people type them."""

import gzip
import json
import logging
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer

from lhotse_ext.errors import DataError

MAX_LINE_BYTES = 1024 * 1024

_log = logging.getLogger(__name__)
_UNDECODED = re.compile("[\ud800-\udfff]")
_GAP = re.compile(r"(?<! ) *[\t\r\n][ \t\r\n]*|[\t\r\n]+|\xa0")
_EDGES = re.compile(r"^[\s\0\ufeff\u200b]+|(?<![\s\0\ufeff\u200b])[\s\0\ufeff\u200b]+$")
_SECONDS = re.compile(r"(?:(?:(\d{1,4}):)?(\d{1,4}):)?((?:\d{1,9}[.,]?|[.,]\d)\d*(?:[eE][-+]?\d{1,2})?)")


def read_lines(path: Path, encoding: str | None = None, *, max_line: int = MAX_LINE_BYTES) -> Iterator[str]:
    """The lines of a text file, gzipped or not. Stray bytes stay in them: see :func:`is_undecoded`.

    :raises DataError: if the file is unreadable, not text, of unclear encoding, or has too long a line.
    """
    with _opened(path, "rt", encoding=encoding or find_encoding(path, max_line), errors="surrogateescape") as file:
        for number, whole in enumerate(iter(partial(file.readline, max_line + 2), ""), 1):
            line = whole.removesuffix("\n").lstrip("\ufeff")
            if 4 * len(line) > max_line and len(line.encode(errors="replace")) > max_line:
                raise DataError(
                    f"{path}, line {number}: longer than the limit of {max_line >> 20} MiB. "
                    "Check that this is a text file with one row on each line."
                )
            yield line


def find_encoding(path: Path, max_line: int = MAX_LINE_BYTES) -> str:
    """A UTF form or, with a warning, Windows-1252. Other encodings cannot be told apart, so they are refused."""
    with _opened(path, "rb") as file:
        start = file.read(4096)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{path} is a spreadsheet or a zip archive. Save it as CSV (UTF-8), or unpack it.")
    if (unicode := json.detect_encoding(start)) != "utf-8" or (len(start) < 4096 and start.isascii()):
        return unicode
    lines = enumerate(read_lines(path, "utf-8", max_line=max_line), 1)
    beyond_ascii = dict(islice(((number, line) for number, line in lines if not line.isascii()), 1000))
    invalid = {number: line for number, line in beyond_ascii.items() if is_undecoded(line)}
    if 2 * len(invalid) <= len(beyond_ascii):
        return "utf-8"  # A stray byte costs its own row. The library would take the whole file for Windows-1252.
    # The library counts Spanish and British punctuation as noise, and lets Polish pass as superscripts.
    sample = "\n".join(invalid.values()).encode(errors="surrogateescape").translate(None, b"\xa1\xa3\xbf")
    if charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"]) and not re.search(b"[\xb3\xb9][a-z]", sample):
        _log.warning(
            f"{path}, line {min(invalid)}: not UTF-8, so read as Windows-1252 (Western European). "
            "If its accents come out wrong, name the encoding with --encoding."
        )
        return "cp1252"
    raise DataError(
        f"{path}, line {min(invalid)}: not UTF-8, and the bytes do not show for certain which encoding it is. If it "
        "is text, save it as UTF-8, or name the encoding with --encoding: for example cp1252 (Western), cp1250 "
        "(Central European), cp1251 (Cyrillic), gb18030 or big5 (Chinese), cp932 (Japanese), cp949 (Korean)."
    )


def is_undecoded(text: str) -> bool:
    """Whether ``text`` holds bytes that were not valid in the file's encoding."""
    return not text.isascii() and bool(_UNDECODED.search(text))


def tidy(text: str) -> str:
    """``text`` on one line, without space around it, with accents composed (NFC)."""
    if text.isprintable():
        return unicodedata.normalize("NFC", text.strip())
    return unicodedata.normalize("NFC", _GAP.sub(" ", _EDGES.sub("", text)))


def tidy_all(texts: list[str]) -> list[str]:
    """:func:`tidy` for each of ``texts``, which is quicker if they need no more than trimming."""
    joined = " ".join(texts)
    return list(map(str.strip if joined.isprintable() and unicodedata.is_normalized("NFC", joined) else tidy, texts))


def parse_seconds(text: str) -> float | None:
    """The seconds that ``61.5``, ``61,5`` or ``1:01.5`` stand for; None if ``text`` is not a time."""
    if len(text) < 10 and text.replace(".", "", 1).isdecimal():
        return float(text)
    if not (time := _SECONDS.fullmatch(unicodedata.normalize("NFKC", text))):
        return None
    return 3600 * int(time[1] or 0) + 60 * int(time[2] or 0) + float(time[3].replace(",", "."))


@contextmanager
def _opened(path: Path, mode: str, **decoding: Any) -> Iterator[Any]:
    try:
        with gzip.open(path, mode, **decoding) if path.suffix.lower() == ".gz" else path.open(mode, **decoding) as file:
            yield file
    except UnicodeError as error:
        raise DataError(f"{path} does not fit its encoding ({error}). Name the right one with --encoding.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
