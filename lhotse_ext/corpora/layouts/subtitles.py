"""The cues of ``.srt`` and ``.vtt`` files.

Libraries for these formats refuse a whole file over one bad cue, or pass over it in silence.
"""

import html
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lhotse_ext.corpora.lines import is_undecoded, parse_seconds, read_lines, tidy

_ARROW = re.compile(r"[-\u2013\u2014]+ ?>")
_STARTS_WITH_TIME = re.compile(r"-?\d+:\d")
_TIME = re.compile(r"(\d+:)?\d+:\d+([.,]\d+)?")
_NOT_SPEECH = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|$)")
_VOICE = re.compile(r"<v(?:\.[^\s<>]+)?\s+([^<>]+)>")
_WORD_TIME = re.compile(r"<[\d:]+\.\d+>")
_MARKUP = re.compile(
    r"<rt>[^<>]*</rt>|</?(?:[biuscv]|font|lang|ruby|rt|span)\b[^<>]*>|<[\d:]+\.\d+>|\{\\[^{}]*\}", re.I
)


class Cue(NamedTuple):
    """What is said between two times."""

    #: The line of its times, from 1.
    line: int
    start: float = 0.0
    end: float = 0.0
    text: str = ""
    speaker: str | None = None
    #: Why it cannot be used, with the remedy.
    problem: str | None = None


def read_cues(path: Path, encoding: str | None) -> Iterator[Cue]:
    """The cues in order, without markup."""
    lines = [tidy(line) for line in read_lines(path, encoding)]
    # Captions with a time for each word scroll: a cue starts by repeating the last line of the one before it.
    scrolls = any(map(_WORD_TIME.search, lines))
    last_line = ""
    for number, times, body in _blocks(lines, is_vtt=path.suffix.lower() == ".vtt"):
        plain = [line for line in map(_without_markup, body) if line]
        if scrolls and plain and plain[0] == last_line and not _WORD_TIME.search(body[0]):
            del plain[0]
        if scrolls and not plain:
            continue
        last_line = plain[-1] if plain else ""
        voices = {tidy(html.unescape(voice)) for line in body for voice in _VOICE.findall(line)}
        yield _cue(number, times, " ".join(plain), voices.pop() if len(voices) == 1 else None)


def _blocks(lines: list[str], is_vtt: bool) -> Iterator[tuple[int, str, list[str]]]:
    """Each cue's line number, its line of times (empty if it has lost that) and its lines of text.

    A cue is found by its times, because people leave out the blank line before one, and put blank lines in its text.
    """
    block: tuple[int, str, list[str]] | None = None
    in_comment = False
    for number, (before, line, after) in enumerate(zip(["", *lines], lines, [*lines[1:], ""], strict=False), 1):
        if _has_times(line) or (line.isdecimal() and not before and after and not _has_times(after) and not is_vtt):
            if block:
                yield block
            block, in_comment = (number, line if _has_times(line) else "", []), False
        elif not line or in_comment:
            in_comment = in_comment and bool(line)
        elif is_vtt and not before and _NOT_SPEECH.match(line):
            in_comment = True
        elif not (_has_times(after) and (line.isdecimal() or (is_vtt and not before))):  # That is a cue's name.
            block = block or (number, "", [])
            block[2].append(line)
    if block:
        yield block


def _has_times(line: str) -> bool:
    return "-->" in line or bool(_STARTS_WITH_TIME.match(line) and _ARROW.search(line))


def _without_markup(line: str) -> str:
    return " ".join(html.unescape(_MARKUP.sub("", line)).split())


def _cue(number: int, times: str, text: str, speaker: str | None) -> Cue:
    words = _ARROW.sub(" ", times).split()[:2]  # Settings such as align:start may follow.
    start, end, *_ = [*(parse_seconds(word) if _TIME.fullmatch(word) else None for word in words), None, None]
    if start is None or end is None:
        return Cue(number, problem="the cue has no readable times. Write them as 00:01:02,500 --> 00:01:04,000.")
    if not text:
        return Cue(number, start, end, problem="the cue has no text. Fill it in.")
    if is_undecoded(text + (speaker or "")):
        return Cue(number, start, end, problem="the cue has bytes that do not fit the encoding. Pass --encoding.")
    return Cue(number, start, end, text, speaker)
