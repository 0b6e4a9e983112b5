"""Choosing clips where Whisper has missed a word of the text, or misplaced it. The sound and the words are given."""

from types import SimpleNamespace

import numpy as np
import pytest

from lhotse_ext.segmentation.checking import checked_clips, ends_that_differ
from lhotse_ext.segmentation.clips import Planner
from lhotse_ext.segmentation.listener import Word
from lhotse_ext.segmentation.pauses import STEP_SAMPLES, Section
from lhotse_ext.segmentation.script import Script


def section_of(sound):
    """Noise and silence, with a character for each 0.4 s."""
    loud = np.repeat([each != " " for each in sound], 40 * STEP_SAMPLES)
    samples = np.random.default_rng(0).normal(size=len(loud)) * np.where(loud, 0.1, 1e-4)
    detector = SimpleNamespace(frame_length=STEP_SAMPLES, probabilities=lambda _: loud[::STEP_SAMPLES])
    return Section(samples, detector)


def texts_of(clips):
    return ["".join(word.text for word in clip.words).strip() for clip in clips]


def planned(text, sound, places, longest=1000, heard=None):
    """The texts of the clips.

    :param sound: a character for each 0.4 s: a space for silence, ``w`` for a word that Whisper wrote, and ``m`` for
        one that it missed.
    :param places: the number in the text of each word that it wrote.
    :param heard: what it writes for each clip by itself, in turn.
    """
    script, starts = Script(text), [40 * number + 5 for number, each in enumerate(sound) if each == "w"]
    window = SimpleNamespace(language="en")
    words = [
        Word(script.written(range(place, place + 1)), start, start + 2, [0], window, range(place, place + 1))
        for start, place in zip(starts, places, strict=True)
    ]
    planner = Planner(section := section_of(sound), words, script, [], (10, longest))

    def transcribe(pieces, languages):
        return [SimpleNamespace(text=heard.pop(0)) for _ in pieces]

    return texts_of(checked_clips(planner, section, transcribe) if heard else planner.clips())


@pytest.mark.parametrize(
    ("sound", "expected"),
    [
        (" w w w w ", ["1 2", "7 8"]),
        (" w w mw w ", ["1 2", "8"]),
        (" w wm w w ", ["1", "7 8"]),
    ],
)
def test_no_clip_takes_in_a_word_that_whisper_missed(sound, expected):
    assert planned("1 2 3 4 5 6 7 8", sound, [0, 1, 6, 7]) == expected


def test_a_heading_costs_no_speech_but_a_few_words_in_a_sentence_do():
    assert planned("It ended. CHAPTER II We left.", " w w w w ", [0, 1, 4, 5]) == ["It ended.", "We left."]
    assert planned("It ended at last. We left.", " w w w w ", [0, 1, 4, 5]) == ["It ended", "We left."]
    assert planned("It ended and so we left.", " w w w w ", [0, 1, 4, 5]) == ["It", "left."]


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [(40, 140, ["Go.", "A dog"]), (40, 125, []), (0, 140, ["Go. A", "dog"])],
    ids=["only after it", "on neither side", "on both sides"],
)
def test_a_short_first_word_crosses_a_gap_if_it_has_room(first, later, expected):
    window = SimpleNamespace(language="en")
    times = {"Go. ": (first, first + 35), "A ": (77, 79), "dog": (later, 150)}
    words = [Word(text, start, end, [0], window) for text, (start, end) in times.items()]
    planner = Planner(section_of("ww w "), words, None, [], (10, 120))
    assert texts_of(planner.clips()) == expected


def test_an_edge_that_proves_wrong_gives_way_to_another():
    given = "One two. Three four", " w w w w ", range(4), 260
    assert planned(*given, heard=["1, 2", "3, 4"]) == ["One two.", "Three four"]
    assert planned(*given, heard=["1", "2, 3, 4", "1, 2, 3", "4"]) == ["One two. Three", "four"]
    assert planned(*given, heard=["Nothing that the text has, at any time."] * 9) == []


def test_the_last_plan_keeps_neither_clip_at_a_wrong_edge(monkeypatch):
    monkeypatch.setattr("lhotse_ext.segmentation.checking._MOST_PLANS", 1)
    assert planned("One two. Three four", " w w w w ", range(4), 260, heard=["1, 2", "2, 3, 4"]) == []


@pytest.mark.parametrize(
    ("written", "heard", "ends"),
    [
        ("six eight one six.", "6 8 1", [1]),
        ("the egg", "Boil the egg.", [0]),
        ("a blue sky is", "Blue sky.", [0, 1]),
        ("four zero three", "For 0, 3", []),
        ("woodcutters of 1455", "Wood cutters of fourteen 55", []),
    ],
)
def test_only_a_word_too_many_or_too_few_makes_an_edge_wrong(written, heard, ends):
    assert ends_that_differ(written, heard) == ends
