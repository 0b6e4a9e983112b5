"""The story of one recording. It is taken four minutes at a time, so that neither memory nor a kill costs more.

1. Find the section's speech and pauses (:mod:`.pauses`).
2. Hear its words, with their times (:mod:`.hearing`), and find them in the text if there is one (:mod:`.script`).
3. Choose the clips (:mod:`.clips`), and with a text, hear each by itself (:mod:`.checking`).
4. Write down the clips and where to go on (:mod:`.outcomes`).
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.models.vad import SpeechDetector
from lhotse_ext.segmentation.checking import checked_clips
from lhotse_ext.segmentation.clips import Clip, Planner, mean_log_probability
from lhotse_ext.segmentation.hearing import Hearing
from lhotse_ext.segmentation.listener import Listener, Word
from lhotse_ext.segmentation.outcomes import Kept, LeftOut, Outcome
from lhotse_ext.segmentation.pauses import RATE, STEPS_PER_SECOND, Loss, Section
from lhotse_ext.segmentation.script import Script
from lhotse_ext.segmentation.sources import Source, Turn
from lhotse_ext.text.transcripts import UNSPACED

_LONGEST_CLIP = 3600  # Seconds.
_SECTION = 240  # Seconds. The last may have a quarter more.
_UNTRUSTED = 300  # Steps at the end of a section, which may fall inside a word.
_QUOTED = 200  # Characters of what was left out.


@dataclass(frozen=True)
class Settings:
    """The arguments of :func:`lhotse_ext.segment` that say how a recording is segmented."""

    model: str
    language: str | None
    min_duration: float
    max_duration: float
    device: str
    precision: str

    def __post_init__(self) -> None:
        if not 0 <= self.min_duration < self.max_duration <= _LONGEST_CLIP:
            raise ConfigError(
                f"--min-duration ({self.min_duration:g}) must be at least 0 and below --max-duration "
                f"({self.max_duration:g}), which may be {_LONGEST_CLIP} at most. Give both in seconds."
            )


class Segmenter:
    """The models of a job. They are loaded on first use, in the process that runs them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @cached_property
    def _listener(self) -> Listener:
        settings = self._settings
        return Listener(settings.model, settings.language, settings.device, settings.precision)

    @cached_property
    def _detector(self) -> SpeechDetector:
        return SpeechDetector()

    def weights(self) -> str:
        """Load the models, and tell which they are."""
        _ = self._detector
        return self._listener.weights

    def run(
        self, source: Source, path: Path, stamp: str, weights: str, on_progress: Callable[[float], None] | None = None
    ) -> None:
        """Go on with the recording whose outcome so far is at ``path``.

        :param on_progress: is told how many of its seconds are done.
        """
        if weights != self.weights():
            raise ConfigError("The workers have different weights. Give every machine the same model files.")
        outcome = Outcome.read(path)
        outcome.stamp, outcome.failure = stamp, None
        while not outcome.is_settled:
            try:
                self._add_section(source, outcome, on_progress or (lambda seconds: None))
            except DataError as error:
                outcome.failure = str(error)
            outcome.write(path)

    def _add_section(self, source: Source, outcome: Outcome, on_progress: Callable[[float], None]) -> None:
        cut, settings, done = source.cut, self._settings, outcome.steps
        limits = (
            math.ceil(round(settings.min_duration * STEPS_PER_SECOND, 6)),
            math.floor(round(settings.max_duration * STEPS_PER_SECOND, 6)),
        )
        offset, most = done / STEPS_PER_SECOND, max(_SECTION, 4 * math.ceil(settings.max_duration))
        rest = float(cut.duration) - offset  # NumPy's numbers cannot be stored in an outcome.
        is_last = rest <= 1.25 * most
        duration = rest if is_last else most
        samples, span = source.read(offset, duration, [RATE])
        if len(samples[RATE]) < RATE // 10:
            raise DataError(f"it lasts only {cut.duration:g} s. Remove it.")
        section = Section(samples[RATE], self._detector)
        section.pauses[0].is_edge &= outcome.is_between_words

        script = _script_of(source.text) if source.text else None
        tally, language = Counter(outcome.languages), self._language_of(source)
        words = Hearing(section, script, outcome.position).words(
            lambda windows: self._listener.hear(windows, language, tally),
            lambda step: on_progress(offset + step / STEPS_PER_SECOND),
        )
        turns = [Turn(each.start - offset, each.end - offset, each.speaker) for each in source.turns]
        planner = Planner(section, words, script, [each for each in turns if each.end > 0], limits)

        clips = checked_clips(planner, section, self._listener.transcribe_long) if script else planner.clips()
        end = section.steps
        if not is_last:
            end, outcome.is_between_words = _where_to_go_on(section, clips)
            clips = [clip for clip in clips if clip.end <= end]
        outcome.spans.append(span)
        outcome.kept += [_kept(clip, done) for clip in clips]
        for start, stop, loss in planner.left_out(clips, end):
            text = "".join(word.text for word in planner.words_in(start, stop)).strip()[:_QUOTED]
            outcome.left_out.append(LeftOut(done + start, done + stop, loss.name, text))
        places = [word.place.stop for word in planner.words_in(0, end) if word.place]
        outcome.position = places[-1] if places else outcome.position
        outcome.steps, outcome.languages, outcome.is_finished = done + end, dict(tally), is_last

    def _language_of(self, source: Source) -> str | None:
        """Whisper's code for the recording's own language, unless the settings name one for all."""
        try:
            return None if self._settings.language else self._listener.language_code(source.language)
        except ConfigError as error:  # The other recordings may be in other languages.
            raise DataError(str(error)) from error


_script_of = lru_cache(1)(Script)  # The chapters of a book may all have its whole text.


def _where_to_go_on(section: Section, clips: list[Clip]) -> tuple[int, bool]:
    """The step at which the next section is to begin, and whether that lies between words."""
    last = section.steps - _UNTRUSTED
    if doubtful := [clip for clip in clips if clip.end > last]:
        return doubtful[0].start, True
    first = max(section.steps // 2, clips[-1].end if clips else 0)
    if edges := [pause for pause in section.pauses_in(first, last) if pause.is_edge and pause.clip_end() <= last]:
        return max(first, min(edges[-1].clip_start(), last)), True
    return last, section.losses[last] is Loss.NO_SPEECH


def _kept(clip: Clip, offset: int) -> Kept:
    """The scores are those of the clip's own words where there are such, and otherwise its windows' worst."""
    windows = [word.window for word in clip.words]
    text = "".join(
        # Whisper puts no space at the end of a window, and neither do some scripts between words.
        f"{word.text} " if following.window is not word.window and not word.place and _needs_space(word) else word.text
        for word, following in zip(clip.words, [*clip.words[1:], clip.words[-1]], strict=True)
    )
    scores = {
        "mean_log_probability": mean_log_probability(clip.words),
        "lowest_log_probability": min(min(word.log_probabilities) for word in clip.words),
        "no_speech_probability": max(each.no_speech_probability for each in windows),
        "compression_ratio": max(each.compression_ratio for each in windows),
        "language_probability": min(each.language_probability for each in windows),
    }
    rounded = {name: round(value, 3) for name, value in scores.items()}
    return Kept(offset + clip.start, offset + clip.end, text.strip(), windows[0].language, clip.speaker, rounded)


def _needs_space(word: Word) -> bool:
    return not word.text[-1].isspace() and not UNSPACED.search(word.text)
