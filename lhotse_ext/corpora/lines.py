"""A text file's lines, whatever its encoding and line ends."""

import gzip
import json
import logging
import re
import unicodedata
import zlib
from pathlib import Path

from lhotse_ext.errors import DataError

MAX_LINE_BYTES = 1024 * 1024

_log = logging.getLogger(__name__)
_UNDECODED = re.compile("[\ud800-\udfff]")
_GAP = re.compile(r"(?<! ) *[\t\r\n][ \t\r\n]*|[\t\r\n]+|\xa0")
_EDGES = re.compile(r"^[\s\0\ufeff\u200b]+|(?<![\s\0\ufeff\u200b])[\s\0\ufeff\u200b]+$")
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save it as CSV (UTF-8), or unpack it",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV (UTF-8)",
    b"PAR1\x15": "a Parquet file. Export its audio as files and its other columns as CSV or JSON Lines",
}
# What Windows-1252 text has beyond ASCII: a few accented letters beside plain ones, and punctuation.
_WESTERN = re.compile(
    "(?<=[A-Za-z])[À-ÿŒœ]{1,3}|[À-ÿŒœ]{1,2}(?=[A-Za-z])|(?<![^\0-~])[àÀéÉèÈóôåÅ](?![^\0-~])"
    "|[\u2018\u2019\u201a\u201c-\u201e\u2013\u2014…«»\xa0€°]|(?<![A-Za-z])[¡¿£§©µ½¼]|(?<![A-Za-z]{2})[ªº²]"
)


def read_lines(path: Path, encoding: str | None = None, *, max_line: int = MAX_LINE_BYTES) -> list[str]:
    """The lines of a text file, gzipped or not. Stray bytes stay in them: see :func:`is_undecoded`.

    :raises DataError: if the file is unreadable, not text, of unclear encoding, or has too long a line.
    """
    data = _read_bytes(path, max_line)
    for magic, kind in _NOT_TEXT.items():
        if data.startswith(magic):
            raise DataError(f"{path} is {kind}.")
    encoding = encoding or _infer_encoding(data, path)
    try:
        text = data.decode(encoding, "surrogateescape")
    except UnicodeError as error:
        raise DataError(f"{path} is not {encoding} text ({error}). Name its encoding with --encoding.") from None
    # Not ``splitlines``, which also breaks at characters that may be part of a transcript.
    return [line.lstrip("\ufeff") for line in re.split(r"\r*\n|\r", text)]


def is_undecoded(text: str) -> bool:
    """Whether ``text`` holds bytes that were not valid in the file's encoding."""
    return not text.isascii() and bool(_UNDECODED.search(text))


def tidy(text: str) -> str:
    """``text`` on one line, without space around it, with accents composed (NFC)."""
    if text.isascii() and text.isprintable():
        return text.strip()
    return unicodedata.normalize("NFC", _GAP.sub(" ", _EDGES.sub("", text)))


def _read_bytes(path: Path, max_line: int) -> bytes:
    data = bytearray()
    start = 0  # Of the line that is not yet complete.
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while chunk := file.read(MAX_LINE_BYTES):
                data += chunk
                while len(data) - start > max_line:
                    end = max(data.rfind(mark, start, start + max_line + 1) for mark in (b"\n", b"\r"))
                    if end < 0:
                        raise DataError(
                            f"{path}, line {len(data[:start].splitlines()) + 1}: longer than the limit of "
                            f"{max_line >> 20} MiB. Check that this is a text file with one row on each line."
                        )
                    start = end + 1
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    return bytes(data)


def _infer_encoding(data: bytes, path: Path) -> str:
    unicode = json.detect_encoding(data)  # UTF-8, -16 or -32, by the byte-order mark or by the zero bytes.
    if unicode != "utf-8":
        return unicode
    beyond_ascii = {
        number: is_undecoded(line.decode("utf-8", "surrogateescape"))
        for number, line in enumerate(data.splitlines(), 1)
        if not line.isascii()
    }
    invalid = [number for number, undecoded in beyond_ascii.items() if undecoded]
    if 2 * len(invalid) <= len(beyond_ascii):
        return "utf-8"  # The rows that hold stray bytes, if any, are rejected one by one.
    if b"\0\0" in data[:4096]:
        raise DataError(f"{path} is not a text file. Give a corpus folder, a table or a Lhotse manifest.")
    line = invalid[0]
    if _WESTERN.sub("", data.decode("cp1252", "replace")).isascii():
        _log.warning(
            f"{path}, line {line}: not UTF-8, so read as Windows-1252 (Western European). "
            "If its accents come out wrong, name the encoding with --encoding."
        )
        return "cp1252"
    raise DataError(
        f"{path}, line {line}: not UTF-8, and the bytes do not show for certain which encoding it is. "
        f"Save it as UTF-8, or name the encoding with --encoding: for example cp1252 (Western), cp1250 "
        "(Central European), cp1251 (Cyrillic), gb18030 or big5 (Chinese), cp932 (Japanese), cp949 (Korean)."
    )
