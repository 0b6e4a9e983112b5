"""Cuts and RTTM files as people have them."""

import numpy as np
import pytest
from lhotse import CutSet, Recording, SupervisionSegment
from lhotse.utils import fastcopy

from lhotse_ext import DataError, segment
from lhotse_ext.segmentation.sources import Source
from tests.segmentation.talks import write_talk


def cut_with_turn(path, speaker="ann <NA> <NA>"):
    write_talk(path, "sky-question", 0.5)
    path.with_suffix(".rttm").write_text(f"SPEAKER {path.stem} 1 0.0 9.0 <NA> <NA> {speaker}\n")
    return Recording.from_file(path).to_cut()


def test_a_cut_may_have_numpy_times(heard, tmp_path):
    cut = cut_with_turn(tmp_path / "talk.wav")
    cut = fastcopy(cut, start=np.float64(0), duration=np.float64(cut.duration))
    (clip,) = segment(CutSet.from_cuts([cut]), tmp_path / "out")
    assert "blue" in clip.supervisions[0].text


@pytest.mark.parametrize("perturb", ["perturb_speed", "perturb_tempo"])
def test_turns_are_not_applied_at_another_speed(tmp_path, perturb):
    cut = cut_with_turn(tmp_path / "talk.wav")
    assert Source.of(cut.perturb_volume(0.5)).turns == [(0, 9, "ann")]
    with pytest.raises(DataError, match="speed was changed"):
        Source.of(getattr(cut, perturb)(0.9))


@pytest.mark.parametrize("empty", ["NA", "<na>"])
def test_empty_fields_are_no_part_of_a_name(tmp_path, empty):
    assert Source.of(cut_with_turn(tmp_path / "talk.wav", f"ann lee {empty} {empty}")).turns == [(0, 9, "ann lee")]


def test_a_letter_or_a_digit_names_a_speaker_only_within_a_recording(heard, tmp_path):
    for name, speaker in {"a": "A", "b": "A", "c": "0", "d": "103", "e": "Al"}.items():
        cut_with_turn(tmp_path / f"in/{name}.wav", speaker)
    assert segment(tmp_path / "in", tmp_path / "out").speakers == {"a-A", "b-A", "c-0", "103", "Al"}


def test_a_language_that_the_model_lacks_costs_only_its_recording(heard, tmp_path):
    for name in "ab":
        write_talk(tmp_path / f"in/{name}.wav", "sky-question", 0.5)
    (tmp_path / "in/a.zu.srt").write_text("1\n00:00:00,000 --> 00:00:02,000\nSawubona.\n")
    assert [cut.recording_id for cut in segment(tmp_path / "in", tmp_path / "out")] == ["b"]
    assert "does not know the language 'zu'" in (tmp_path / "out/rejected.jsonl").read_text()


def test_a_clip_takes_the_labels_but_not_what_describes_the_whole_recording(heard, tmp_path):
    cut = cut_with_turn(tmp_path / "talk.wav")
    cut.custom = {"microphone": "near", "context": "a quiz", "phonemes": "w aI", "num_words": 9, "raw_text": "Why"}
    (clip,) = segment(CutSet.from_cuts([cut]), tmp_path / "out")
    assert clip.custom.keys() & cut.custom.keys() == {"microphone", "context"}


def test_clips_keep_the_name_that_a_speaker_had_before_a_merge(heard, tmp_path):
    write_talk(tmp_path / "talk.wav", "sky-question", 0.5)
    cut, before = Recording.from_file(tmp_path / "talk.wav").to_cut(), {"speaker_before_merge": "ann"}
    cut.supervisions = [SupervisionSegment("talk", "talk", 0, cut.duration, speaker="ann-2", custom=before)]
    (clip,) = segment(CutSet.from_cuts([cut]), tmp_path / "out")
    assert (clip.supervisions[0].speaker, clip.supervisions[0].custom) == ("ann-2", before)
