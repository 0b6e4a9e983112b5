"""Transcripts: how long they are, and whether their words' times and their length fit the audio.

A speaking rate is compared with the median of the dataset's clips in the same script, since a Han character takes
about three times as long to say as a Latin letter. Questions and answers have a median each, as their voices differ.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from functools import cache
from itertools import pairwise
from operator import itemgetter
from statistics import fmean, median
from typing import Any

import numpy as np

from lhotse_ext.analysis.clips import Clip
from lhotse_ext.analysis.ledger import Ledger, Place
from lhotse_ext.analysis.measurements import Measurements, Thresholds
from lhotse_ext.analysis.tallies import Distribution
from lhotse_ext.faults.catalogue import Check, Fault
from lhotse_ext.faults.transcripts import SLACK, TimedWord, check_words
from lhotse_ext.store.parts import side_of
from lhotse_ext.text.tokens import SNAC_FRAME_RATE
from lhotse_ext.text.transcripts import UNSPACED

_WORD_CHARACTER = re.compile(r"[^\W_]")
_EXAMPLE_CHARACTERS = 200

_LONG_GAP_SECONDS = 3.0
_LEAST_COVERAGE = 0.2
_MISTAKEN_RATES: dict[float, str] = {
    50: "Whisper's 50 a second",
    75: "EnCodec's 75 a second",
    7 * SNAC_FRAME_RATE: "tokens",
    100: "100 a second",
    1000: "milliseconds",
}

# Letters a second in ordinary speech. They weigh scripts against each other within one transcript, and stand in for
# the median of a script that the dataset has too few clips of.
_ALPHABETS = 13.0
_USUAL_RATES = {"Han": 4.5, "Hangul": 5.0, "Ethiopic": 5.5, "Kana": 7.5, "Digit": 3.5}
_SCRIPT_NAMES = {"CJK": "Han", "IDEOGRAPHIC": "Han", "HIRAGANA": "Kana", "KATAKANA": "Kana"}
_ENOUGH_CLIPS = 5
_ENOUGH_WORDS = 3  # An aligner often mishears a word that is spoken alone.
# Words that are not said get up to a quarter from letters that happen to fit. Misheard words score as little, but
# hardly where the aligner is sure of the others. There the threshold is so many times as high.
_CLEAR_SCORE, _STRICTER_IF_CLEAR = 0.95, 5
_SQUEEZED_WORDS, _LEAST_LETTER_SECONDS = 5, 0.022  # Nobody keeps up 45 letters a second for so many words.

# Seconds by which a clip may be shorter or longer than the threshold allows. Without them a single word, whose
# length says little, would often be flagged.
_SHORTER, _LONGER = 0.3, 1.0
_LONG_PAUSE = 1.0
_PLOTTED_FACTORS = np.geomspace(1 / 4, 4, 41)
_NO_LETTERS = bytes(code for code in range(128) if not chr(code).isalpha())
_NO_DIGITS = bytes(code for code in range(128) if not chr(code).isdigit())


def count_words(text: str) -> int:
    """Count what stands between spaces and has a letter or digit. In a script without spaces each letter counts."""
    return sum(1 for word in UNSPACED.sub(r" \g<0> ", text).split() if _WORD_CHARACTER.search(word))


def count_letters(text: str) -> int:
    """The number of letters and digits."""
    return len(_WORD_CHARACTER.findall(text))


class Transcripts:
    """The lengths of a part's transcripts."""

    def __init__(self) -> None:
        self._lengths = {name: Distribution() for name in ("characters", "words", "tokens")}
        self._unspaced = 0
        self._examples: dict[str, dict[str, Any]] = {}

    def add(self, place: Place, clip: Clip) -> None:
        if clip.text_tokens is not None:
            self._lengths["tokens"].add(len(clip.text_tokens))
        if not clip.text:
            return
        self._lengths["characters"].add(len(clip.text))
        self._lengths["words"].add(count_words(clip.text))
        self._unspaced += bool(UNSPACED.search(clip.text))
        example = {"id": place.id, "characters": len(clip.text), "text": clip.text[:_EXAMPLE_CHARACTERS]}
        for name, choose in (("shortest", min), ("longest", max)):
            self._examples[name] = choose(self._examples.get(name, example), example, key=itemgetter("characters"))

    def summary(self) -> dict[str, Any]:
        lengths = {name: each.summary() for name, each in self._lengths.items()}
        return {**lengths, "unspaced": self._unspaced, "examples": self._examples}


class Alignments:
    """The times of a part's words."""

    def __init__(self, name: str, ledger: Ledger) -> None:
        self._name, self._ledger = name, ledger
        self._words, self._tokens = Distribution(), Distribution()
        self._coverage, self._gaps = Distribution(3), Distribution(2)
        self._overlaps = 0

    def add(self, place: Place, clip: Clip) -> None:
        words = clip.words
        if not words:
            return
        self._words.add(len(words))
        if any(word.tokens is not None for word in words):
            self._tokens.add(sum(word.tokens or 0 for word in words))
        seconds, end = clip.seconds or math.inf, max(word.end for word in words)
        try:
            check_words(self._name, words, seconds)
        except Fault as fault:
            is_misread = fault.check is Check.WRONG_FRAME_RATE and clip.cut is None
            hint = _mistaken_rate(end, seconds) if is_misread else ""
            self._ledger.flag(fault.check, place, self._name, fault.detail + hint)
            return
        if clip.cut is None and _written_in_seconds(words, end, seconds):
            detail = f"the last word ends at frame {end * SNAC_FRAME_RATE:.2f} of {seconds:.2f} s, as if in seconds"
            self._ledger.flag(Check.WRONG_FRAME_RATE, place, self._name, detail)
            return

        covered, reached = 0.0, words[0].start
        for index, word in enumerate(words):
            gap = word.start - reached
            if gap < -SLACK:
                self._overlaps += 1
                detail = f"{word}, after a word that ends at {reached:.2f} s"
                self._ledger.flag(Check.OVERLAPPING_WORDS, place, self._name, detail)
            elif index and gap > 1e-3:
                self._gaps.add(gap)
                if gap > _LONG_GAP_SECONDS:
                    self._ledger.flag(Check.LONG_GAP, place, self._name, f"{gap:.1f} s before {word}")
            covered += max(0, min(word.end, seconds) - max(word.start, reached, 0))
            reached = max(reached, word.end)
        if seconds < math.inf:
            self._coverage.add(covered / seconds)
            if covered < _LEAST_COVERAGE * seconds:
                detail = f"{covered:.2f} of {seconds:.2f} s, and the last ends at {end:.2f} s"
                self._ledger.flag(Check.LOW_COVERAGE, place, self._name, detail)

    def summary(self) -> dict[str, Any]:
        return {
            "words": self._words.summary(),
            "tokens": self._tokens.summary(),
            "coverage": self._coverage.summary(),
            "gaps": self._gaps.summary(),
            "overlaps": self._overlaps,
        }


def _written_in_seconds(words: list[TimedWord], end: float, seconds: float) -> bool:
    """Whether the frames are not whole numbers, and would all lie within the audio if they were seconds."""
    frames = (word.end * SNAC_FRAME_RATE for word in words)
    fits = math.isfinite(seconds) and end * SNAC_FRAME_RATE <= seconds + SLACK
    return fits and any(abs(frame - round(frame)) > 1e-6 for frame in frames)


def _mistaken_rate(end: float, seconds: float) -> str:
    """Say which rate the writer of a ``.pt`` item may have assumed. Speech usually ends a little before its audio."""
    implied = end / seconds * SNAC_FRAME_RATE
    fitting = [name for rate, name in _MISTAKEN_RATES.items() if 0.8 * rate <= implied <= 1.03 * rate]
    return f", as if counted in {' or in '.join(fitting)}" if fitting else ""


def count_spoken(text: str) -> tuple[str, float] | None:
    """The main script of a text, and how many of its letters would take as long to say. None if nothing is said."""
    if text.isascii():  # Most transcripts are, and this is several times faster.
        raw = text.encode()
        counts = {"Latin": len(raw.translate(None, _NO_LETTERS)), "Digit": len(raw.translate(None, _NO_DIGITS))}
    else:
        counts = Counter(filter(None, map(_script_of, unicodedata.normalize("NFC", text))))
    seconds = {script: count / _usual_rate(script) for script, count in counts.items() if count}
    if not seconds:
        return None
    main = max((script for script in seconds if script != "Digit"), key=seconds.__getitem__, default="Digit")
    if "Kana" in seconds and main == "Han":  # Japanese mixes the two, and reads Han at a rate of its own.
        main = "Kana"
    return main, sum(seconds.values()) * _usual_rate(main)


@cache
def _script_of(character: str) -> str:
    """The first word of its Unicode name. It is empty for what is not spoken."""
    if character.isdecimal():
        return "Digit"
    if unicodedata.category(character)[0] not in "LM":
        return ""
    name = unicodedata.name(unicodedata.normalize("NFKC", character)[0], "CJK")
    first = name.replace("-", " ").split()[0]
    return "" if first in ("COMBINING", "VARIATION", "MODIFIER") else _SCRIPT_NAMES.get(first, first.title())


def _usual_rate(script: str) -> float:
    return _USUAL_RATES.get(script, _ALPHABETS)


def _spoken_seconds(clip: Clip) -> float | None:
    """The time in which the transcript is said. Long pauses between aligned words do not count."""
    seconds = clip.transcribed_seconds or clip.seconds
    if not seconds or clip.fills_window:
        return None
    if all(word.start >= 0 and word.start <= word.end and word.end <= seconds for word in clip.words):
        pauses = sum(gap for one, later in pairwise(clip.words) if (gap := later.start - one.end) > _LONG_PAUSE)
        return seconds - pauses if pauses < seconds else seconds
    return seconds


class Speaking:
    """It is shown the clips of all the parts."""

    def __init__(self, ledger: Ledger, thresholds: Thresholds) -> None:
        self._ledger, self._thresholds = ledger, thresholds
        self._groups: dict[tuple[str, str], Distribution] = defaultdict(lambda: Distribution(2))  # By side and script.
        self._rates: dict[str, dict[str, Distribution]] = defaultdict(lambda: defaultdict(lambda: Distribution(2)))
        self._scores: dict[str, Distribution] = defaultdict(lambda: Distribution(2))

    def add(self, place: Place, clip: Clip, measured: Measurements) -> None:
        """Measure a clip into ``measured``. Its rate is judged later, when the medians are known."""
        if (spoken := count_spoken(clip.text)) and (seconds := _spoken_seconds(clip)):
            script, letters = spoken
            measured.script, measured.letters, measured.spoken_seconds = script, letters, seconds
            self._groups[side_of(place.part), script].add(letters / seconds)
            self._rates[place.part][script].add(letters / seconds)
        if clip.words:
            self._check_scores(place, clip, measured)
            self._check_unexplained(place, clip, measured)

    def _check_scores(self, place: Place, clip: Clip, measured: Measurements) -> None:
        scored = [(word, word.score) for word in clip.words if word.score is not None]
        if not scored or not all(0 <= score <= 1 for _, score in scored):  # Other aligners' are not probabilities.
            self._check_squeezed(place, clip.words)
            return
        mean = measured.alignment_score = fmean(score for _, score in scored)
        self._scores[place.part].add(mean)
        if len(scored) < _ENOUGH_WORDS:
            return
        if mean < (least := self._thresholds[Check.TRANSCRIPT_MISMATCH]):
            detail = f"the aligned words score {mean:.2f} on average (threshold {least:g})"
            self._ledger.flag(Check.TRANSCRIPT_MISMATCH, place, "", detail, value=mean, gravity=-mean)

        # The mean hides a few words that are not said. One alone may be a name that the aligner has misheard.
        twos = [(one + other) / 2 for (_, one), (_, other) in pairwise(scored)]
        lowest = measured.lowest_score = min(twos)
        is_clear = median(score for _, score in scored) > _CLEAR_SCORE
        if lowest < (least := self._thresholds[Check.ADDED_WORDS] * (_STRICTER_IF_CLEAR if is_clear else 1)):
            low = [index for index, score in enumerate(twos) if score < least]
            unheard = [word for word, _ in scored[low[0] : low[-1] + 2]]
            text = " ".join(word.text for word in unheard)
            detail = f'"{text:.80}" at {unheard[0].start:.2f} s scores down to {lowest:.2f} (threshold {least:g})'
            self._ledger.flag(Check.ADDED_WORDS, place, "", detail, value=lowest, gravity=len(low))

    def _check_squeezed(self, place: Place, words: list[TimedWord]) -> None:
        """An aligner that gives no scores leaves words that are not said as little time as it can."""
        spare = [word.end - word.start - _LEAST_LETTER_SECONDS * (len(word.text) + 1) for word in words]
        if sum(spare) < 0:  # Then all the times are wrong, which other checks say.
            return
        for first in range(len(words) - _SQUEEZED_WORDS + 1):
            run = slice(first, first + _SQUEEZED_WORDS)
            if sum(spare[run]) < 0 and all(word.is_possible for word in words[run]):
                text = " ".join(word.text for word in words[run])
                detail = f'"{text:.80}" at {words[first].start:.2f} s has too little time to be said'
                self._ledger.flag(Check.ADDED_WORDS, place, "", detail)
                return

    def _check_unexplained(self, place: Place, clip: Clip, measured: Measurements) -> None:
        within = [each for each in clip.unexplained if each.end > 0 and each.start < (clip.seconds or math.inf)]
        if not within:
            return
        longest = max(within, key=lambda each: each.end - each.start)
        seconds = measured.unexplained_seconds = longest.end - longest.start
        if seconds > (most := self._thresholds[Check.MISSING_WORDS]):
            heard = f'something like "{longest.text:.80}"' if longest.text else "sound without words"
            detail = f"{heard} from {longest.start:.2f} to {longest.end:.2f} s (threshold {most:g} s)"
            self._ledger.flag(Check.MISSING_WORDS, place, "", detail, value=seconds, gravity=seconds)

    def check(self) -> None:
        """Flag the rates that are far from their script's."""
        factor = self._thresholds[Check.SPEAKING_RATE]
        references = {group: self._reference(*group) for group in self._groups}
        for place, script, letters, seconds in self._ledger.spoken():
            group = (side_of(place.part), script)
            expected = letters / references[group]
            apart = max(expected / (seconds + _SHORTER), (seconds - _LONGER) / expected)
            if apart > factor:
                whose = "this dataset's median" if self._groups[group].count >= _ENOUGH_CLIPS else "the usual rate"
                detail = (
                    f"{letters / seconds:.1f} letters a second over {seconds:.2f} s; "
                    f"{whose} for {script} script is {references[group]:.1f}"
                )
                self._ledger.flag(Check.SPEAKING_RATE, place, "", detail, value=letters / seconds, gravity=apart)

    def summary(self, part: str) -> dict[str, Any]:
        rates = {}
        for script, found in self._rates[part].items():
            reference = self._reference(side_of(part), script)
            plot = found.counts_between(reference * _PLOTTED_FACTORS)
            rates[script] = {"reference": reference, "letters_per_second": found.summary(), "plot": plot}
        return {"rates": rates, "scores": self._scores[part].summary()}

    def _reference(self, side: str, script: str) -> float:
        found = self._groups[side, script].summary()
        if found is None or found["count"] < _ENOUGH_CLIPS:
            return _usual_rate(script)
        return found["median"]
