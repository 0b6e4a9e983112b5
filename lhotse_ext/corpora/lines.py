"""A text file's lines, whatever its encoding and line ends, and the values in them as people type them."""

import gzip
import io
import json
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from lhotse_ext.corpora.names import is_paperwork
from lhotse_ext.errors import DataError

MAX_LINE_BYTES = 1024 * 1024

_CODE_PAGES = ("cp1252", "cp1250", "cp1254", "cp1257", "cp1251", "cp1253", "cp1255", "cp1256", "mac_roman")
_USUAL_ENCODINGS = (*_CODE_PAGES, "gb18030", "big5", "cp932", "cp949")
# ``start end label``, as HTK and Audacity write.
_TIMED_LABEL = re.compile(r"(0|\d{5,}|\d+\.\d+) +(\d{5,}|\d+\.\d+) +\S")
_DOCUMENTS = (".doc", ".docx", ".odt", ".xlsx", ".xls", ".ods", ".numbers", ".pages")
_NO_TRANSCRIPTS = re.compile(
    r"(speakers?|chapters|books|citation|.*sums?|makefile|state|dataset_dict)(\..*)?|segments|place|(utt|spk|reco)2\w+|"
    r".*\.(md|py|sh|ipynb|ya?ml|toml|ini|cfg|log|md5|sha\d*|m3u8?|cue|url|svg|bib|cff|tar|pdf|rttm|uem|scp|info\.json)"
)
_TRANSCRIPT_KEY = re.compile(rb'"(segments|results|words|\w*(text|transcri|sentence|utterance)\w*)"\s*:', re.IGNORECASE)
_UNDECODED = re.compile("[\ud800-\udfff]")
_GAP = re.compile(r"(?<! ) *[\t\r\n][ \t\r\n]*|[\t\r\n]+|\xa0")
_EDGES = re.compile(r"^[\s\0\ufeff\u200b]+|(?<![\s\0\ufeff\u200b])[\s\0\ufeff\u200b]+$")
_SECONDS = re.compile(r"(?:(?:(\d{1,4}):)?(\d{1,4}):)?((?:\d{1,9}[.,]?|[.,]\d)\d*(?:[eE][-+]?\d{1,2})?)")


def read_lines(path: Path, encoding: str | None = None, *, max_line: int = MAX_LINE_BYTES) -> Iterator[str]:
    """The lines of a text file, gzipped or not.

    :raises DataError: if the file is unreadable, does not fit its encoding, or has too long a line.
    """
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            codec = _codec_for(file.peek(4)[:4], encoding)
            text = io.TextIOWrapper(file, codec, errors="surrogateescape")
            for number, whole in enumerate(iter(partial(text.readline, max_line + 2), ""), 1):
                line = whole.removesuffix("\n").lstrip("\ufeff")
                if 4 * len(line) > max_line and len(line.encode(errors="replace")) > max_line:
                    raise DataError(
                        f"{path}, line {number}: longer than the limit of {max_line >> 20} MiB. "
                        "Check that this is a text file with one row on each line."
                    )
                if is_undecoded(line):
                    raise _wrong_encoding(f"{path}, line {number}", line.encode(codec, "surrogateescape"), codec)
                yield line
    except UnicodeError as error:
        raise DataError(f"{path} does not fit its encoding ({error}). Name the right one with --encoding.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def decode(data: bytes, encoding: str | None, name: object) -> str:
    """The text in ``data``, which messages call ``name``.

    :raises DataError: if it does not fit its encoding.
    """
    codec = _codec_for(data, encoding)
    try:
        return data.decode(codec).lstrip("\ufeff")
    except UnicodeError:
        raise _wrong_encoding(name, data, codec) from None


def read_transcript(path: Path, encoding: str | None, limit: int = MAX_LINE_BYTES) -> str:
    """The text of a ``.txt`` or ``.lab`` file, on one line."""
    lines = [line for line in map(tidy, re.split(r"[\r\n]", read_text(path, encoding, limit))) if line]
    if not lines:
        raise DataError(f"{path} is empty. Put the transcript in it.")
    if all(map(_TIMED_LABEL.match, lines)):
        raise DataError(f"{path} holds timed labels. Put the plain transcript in a .txt file.")
    return " ".join(lines)


def read_text(path: Path, encoding: str | None, limit: int) -> str:
    """The whole of a file that has at most ``limit`` bytes."""
    try:
        with path.open("rb", buffering=0) as file:
            if (size := os.fstat(file.fileno()).st_size) > limit:
                raise DataError(f"{path} is larger than the limit of {limit >> 20} MiB. Divide it.")
            return decode(file.read(size), encoding, path)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def looks_like_transcripts(name: str, start: bytes) -> bool:
    """Whether a file that is no audio may hold what is said in some, going by its name and its first bytes."""
    name = name.lower()
    if name.startswith("transcript"):
        return True
    if is_paperwork(f"{name}.") or _NO_TRANSCRIPTS.fullmatch(name):
        return False
    if name.endswith(".json"):  # Beside a recording, this often only describes it.
        return bool(_TRANSCRIPT_KEY.search(start))
    is_text = b"\0" not in start or start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return name.endswith(_DOCUMENTS) or (is_text and bool(re.search(rb"[A-Za-z\x80-\xff]", start)))


def _codec_for(start: bytes, encoding: str | None) -> str:
    """The first bytes tell the UTF forms apart. Nothing tells the other encodings apart, so the user names them."""
    form = json.detect_encoding(start)
    return encoding or form if form == "utf-8" else form


def _wrong_encoding(name: object, data: bytes, codec: str) -> DataError:
    """The refusal shows how some of ``data`` reads in each usual encoding, so that the user can pick the right one."""
    words = b" ".join([word for word in re.split(rb"[\s,;|]+", data[:100_000]) if not word.isascii()][:3])
    readings = []
    for candidate in _USUAL_ENCODINGS:
        with suppress(UnicodeError):  # Then it is not this one.
            readings.append(f"{candidate} {words.decode(candidate)[:20]!r}")
    return DataError(
        f"{name}: not {codec.removesuffix('-sig').upper()}. Save it as UTF-8, or name its encoding with --encoding. "
        f"The right one is that in which this reads well: {', '.join(readings)}."
    )


def is_undecoded(text: str) -> bool:
    """Whether ``text`` holds stray bytes or halves of characters, as a file's name or a JSON string may."""
    return not text.isascii() and bool(_UNDECODED.search(text))


def tidy(text: str) -> str:
    """``text`` on one line, without space around it, with accents composed (NFC)."""
    if text.isprintable():
        return unicodedata.normalize("NFC", text.strip())
    return unicodedata.normalize("NFC", _GAP.sub(" ", _EDGES.sub("", text)))


def parse_seconds(text: str) -> float | None:
    """The seconds that ``61.5``, ``61,5`` or ``1:01.5`` stand for; None if ``text`` is not a time."""
    if len(text) < 10 and text.replace(".", "", 1).isdecimal():
        return float(text)
    if not (time := _SECONDS.fullmatch(unicodedata.normalize("NFKC", text))):
        return None
    return 3600 * int(time[1] or 0) + 60 * int(time[2] or 0) + float(time[3].replace(",", "."))
