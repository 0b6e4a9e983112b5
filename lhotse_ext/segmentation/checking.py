"""Hearing each clip by itself, to see that its text begins and ends where its audio does.

Whisper's time for a short word or a number may lie in the word beside it, and so on the wrong side of an edge.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from rapidfuzz.distance import Levenshtein

from lhotse_ext.alignment.aligner import word_edges
from lhotse_ext.segmentation.clips import Clip, Planner
from lhotse_ext.segmentation.pauses import STEP_SAMPLES, Loss, Section
from lhotse_ext.segmentation.script import units_of
from lhotse_ext.transcription.transcriber import JoinedTranscript

_MOST_PLANS = 3

_Transcribe = Callable[[Sequence[np.ndarray], Sequence[str]], list[JoinedTranscript]]


def checked_clips(planner: Planner, section: Section, transcribe: _Transcribe) -> list[Clip]:
    """The planner's clips. Where an edge proves wrong, it plans again without that one."""
    heard: set[tuple[int, int]] = set()  # The clips' starts and ends.
    for _ in range(_MOST_PLANS):
        clips = planner.clips()
        new = [clip for clip in clips if (clip.start, clip.end) not in heard]
        heard.update((clip.start, clip.end) for clip in new)
        wrong_edges = [
            (clip.start, clip.end)[end]
            for clip, text in zip(new, _texts(new, section, transcribe), strict=True)
            for end in ends_that_differ("".join(word.text for word in clip.words), text)
        ]
        if not wrong_edges:
            break
        for step in wrong_edges:
            planner.distrust(step)
            section.lose(step - 1, step + 1, Loss.NOT_IN_TEXT)  # This is the reason if no clip comes to span it.
    return list(filter(planner.trusts, clips))


def ends_that_differ(written: str, heard: str) -> list[int]:
    """0 for the start and 1 for the end, if the texts are more alike without the last word of one of them there."""
    ours, theirs = (
        [unit for first, last in pairwise(word_edges(text, by_character=True)) for unit in units_of(text[first:last])]
        for text in (written, heard)
    )

    def distances(first: list[str], second: list[str]) -> np.ndarray:
        """By words alone, a word written as two would seem one too many. By letters alone, so would "for" for 4."""
        return np.array([Levenshtein.distance(first, second), Levenshtein.distance("".join(first), "".join(second))])

    whole = distances(ours, theirs)
    return [
        end
        for end, rest in enumerate((slice(1, None), slice(-1)))
        if all(distances(ours[rest], theirs) < whole) or all(distances(ours, theirs[rest]) < whole)
    ]


def _texts(clips: list[Clip], section: Section, transcribe: _Transcribe) -> list[str]:
    audio = [section.samples[clip.start * STEP_SAMPLES : clip.end * STEP_SAMPLES] for clip in clips]
    return [each.text for each in transcribe(audio, [clip.words[0].window.language for clip in clips])]
