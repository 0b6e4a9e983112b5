"""Reading a cut's transcript, conversation, word times and text tokens, and the errors that those can have."""

import math
import re
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from lhotse import SupervisionSegment
from lhotse.cut import Cut, MixedCut
from lhotse.supervision import AlignmentItem

from lhotse_ext.errors import DataError
from lhotse_ext.faults.catalogue import Check, Fault, as_array, malformed
from lhotse_ext.text.conversations import Messages, check_answered, read_messages
from lhotse_ext.text.tokens import ORPHEUS, SNAC_FRAME_RATE
from lhotse_ext.text.transcripts import overhangs, words_are_stale

#: Times that were rounded to frames may be off by one.
SLACK = 1 / SNAC_FRAME_RATE + 1e-6

# By these factors a last word may end after its audio: first if it was only placed badly, then at another rate.
_PAST_END, _WRONG_RATE = 1.1, 1.5
_LATEST_SECONDS = 1e12
_NUMBER = (float, int, Real)  # The first two are much quicker to test for.
# How Python holds the bytes of a name that is not UTF-8. No tokenizer takes them.
_UNDECODED = re.compile("[\ud800-\udfff]")


class TimedWord(NamedTuple):
    """An aligned word. Times are seconds from the start of the clip.

    :param tokens: how many text tokens it has, if that is stored.
    """

    text: str
    start: float
    end: float
    tokens: int | None = None
    score: float | None = None

    @property
    def is_possible(self) -> bool:
        return -SLACK <= self.start <= self.end < _LATEST_SECONDS

    def __str__(self) -> str:
        return f'"{self.text:.40}" from {self.start:.2f} to {self.end:.2f} s'


def transcript(cut: Cut) -> str:
    """The texts of the cut's supervisions, in the order spoken and joined by spaces.

    :raises DataError: there is no text, or it cannot be trained on.
    """
    return check_text(optional_transcript(cut))


def optional_transcript(cut: Cut) -> str:
    """Like :func:`transcript`, but empty for a cut without text."""
    check_times(cut)
    supervisions = transcribed(cut)
    for each in supervisions:
        if overhangs(each, cut):
            span = f"{each.start:.2f} to {each.end:.2f} s of a {cut.duration:.2f} s cut"
            raise Fault(Check.TEXT_BEYOND_CUT, "text", span)
    text = joined_text(supervisions)
    return text and check_text(text)


def conversation(cut: Cut, needs_answer: bool = True) -> Messages | None:
    """The cut's ``messages``, if it has any. Those of a cut that was padded or mixed with noise are its speech's."""
    if isinstance(cut, MixedCut):
        found = [messages for track in cut.tracks if (messages := conversation(track.cut, needs_answer))]
        if len(found) > 1:
            raise Fault(Check.BAD_CONVERSATION, "messages", f"it is a mix of {len(found)} cuts that each have one")
        return next(iter(found), None)
    if (stored := (cut.custom or {}).get("messages")) is None:
        return None
    try:
        messages = read_messages(stored)
        if needs_answer:
            check_answered(messages)
    except DataError as error:
        raise Fault(Check.BAD_CONVERSATION, "messages", str(error).rstrip(".")) from None
    return messages


def check_times(cut: Cut) -> None:
    if not (isinstance(cut.duration, _NUMBER) and 0 < float(cut.duration) < math.inf):
        raise malformed("duration", cut.duration, "a positive number of seconds")


def transcribed(cut: Cut) -> list[SupervisionSegment]:
    """The supervisions that have a text, in the order spoken."""
    for each in cut.supervisions:
        times = (each.start, each.duration)
        if not all(isinstance(time, _NUMBER) and math.isfinite(time) for time in times):
            raise malformed("supervisions", times, "a start and a duration in seconds")
        if not isinstance(each.text, str | None):
            raise malformed("text", each.text, "a string")
    return sorted((each for each in cut.supervisions if (each.text or "").strip()), key=lambda each: each.start)


def joined_text(supervisions: Sequence[SupervisionSegment]) -> str:
    return " ".join(each.text.strip() for each in supervisions)


def check_text(text: object) -> str:
    """Give ``text`` back, unless it is missing, blank or not Unicode."""
    if not isinstance(text, str) or not text.strip():
        raise DataError("The transcript is empty. Add one, or remove the clip.")
    if _UNDECODED.search(text):
        raise Fault(Check.UNDECODED_TEXT, "text", f"{text!r:.60}")
    return text


def timed_words(cut: Cut, kind: str = "word") -> list[TimedWord]:
    """The cut's aligned words, without the pauses that some aligners list. It must have passed :func:`transcribed`.

    :param kind: another kind of alignment to read, with all its items.
    """
    words = []
    for supervision in sorted(cut.supervisions, key=lambda each: each.start):
        items = (supervision.alignment or {}).get(kind) or []
        try:
            # Lhotse counts a supervision's time from the start of the cut, but its words' from the recording's.
            words += [_timed(item, cut.start) for item in items if item.symbol.strip() or kind != "word"]
        except (AttributeError, TypeError, ValueError):
            raise malformed("words", items, "AlignmentItems with a text and times") from None
    return words


def check_words_fresh(cut: Cut) -> None:
    """Refuse word times that were found for another text. Without a recording they may be a recogniser's own words."""
    if cut.has_recording and any(map(words_are_stale, cut.supervisions)):
        raise Fault(Check.STALE_WORDS, "words", f"they do not fit {joined_text(transcribed(cut))!r:.80}")


def _timed(item: AlignmentItem, origin: float) -> TimedWord:
    start = float(item.start - origin)
    score = float(item.score) if isinstance(item.score, _NUMBER) and math.isfinite(item.score) else None
    return TimedWord(item.symbol, start, start + float(item.duration), score=score)


def check_words(name: str, words: Sequence[TimedWord], seconds: float) -> None:
    """Refuse word times that are impossible, or that pass the end of audio that lasts ``seconds``."""
    for word in words:
        if not word.is_possible:
            raise Fault(Check.BAD_WORD_TIMES, name, str(word))
    end = max((word.end for word in words), default=0)
    if end > _WRONG_RATE * seconds + SLACK:
        detail = f"the last word ends at {end / seconds:.1f} times the audio's {seconds:.2f} s"
        raise Fault(Check.WRONG_FRAME_RATE, name, detail)
    if end > _PAST_END * seconds + SLACK:
        raise Fault(Check.WORDS_PAST_END, name, f"at {end:.2f} of {seconds:.2f} s")


def token_array(tokens: Any) -> np.ndarray | None:
    """Stored text tokens as an array, or None if there are none."""
    array = None if tokens is None else as_array(tokens)
    if tokens is None or (array is not None and not array.size):
        return None
    if array is None or array.ndim != 1 or array.dtype.kind not in "iu":
        raise malformed("text_tokens", tokens, "a flat list of whole numbers")
    if array.min() < 0:
        raise Fault(Check.MALFORMED_FIELD, "text_tokens", f"it has the id {array.min()}")
    return array


def check_text_ids(name: str, ids: Iterable[int]) -> None:
    """Refuse text tokens that could not be told from audio tokens that have Orpheus's offsets."""
    for each in ids:
        if ORPHEUS.audio_start <= each < ORPHEUS.vocab_size:
            raise Fault(Check.TEXT_IN_AUDIO_RANGE, name, f"id {each}")


def check_tokens_fresh(cut: Cut) -> None:
    """Refuse the cut's stored text tokens if they were made from another transcript."""
    tokenized = cut.custom.get("tokenized_text")
    if tokenized is not None and tokenized != joined_text(transcribed(cut)):
        raise Fault(Check.STALE_TOKENS, "text_tokens", f"made from {tokenized!r:.80}")
