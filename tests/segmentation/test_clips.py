"""The clips of real Whisper and Silero, against what is known of the recordings."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Recording, SupervisionSegment, validate

from lhotse_ext import CorpusOptions, DataError, segment
from lhotse_ext.models.whisper.checkpoint import load_decoder
from lhotse_ext.models.whisper.forced import ForcedDecoder
from lhotse_ext.segmentation.listener import Listener
from lhotse_ext.transcription import error_rates
from tests.segmentation.talks import RATE, SHORT_QUESTIONS, TINY, said_in, text_of, write_talk

DIALOGUE = ["spider-question", 0.4, "egg-question"]


def clips(corpus, folder, **options):
    return segment(corpus, folder / "out", model=TINY, progress=False, **options).to_eager()


def reasons(folder):
    return [json.loads(line)["reason"] for line in (folder / "out/rejected.jsonl").read_text().splitlines()]


def test_clips_hold_whole_sentences_and_no_music(heard, tmp_path):
    sentences = write_talk(tmp_path / "talk.mp3", "music", 0.3, *DIALOGUE, 4, "egg-question", 0.2, "music", channels=2)
    cuts = clips(tmp_path / "talk.mp3", tmp_path, max_duration=8)
    validate(cuts, read_data=True)
    said = [said_in(cut, sentences) for cut in cuts]
    assert [sentence for each in said for sentence in each] == sentences
    for cut, own in zip(cuts, said, strict=True):
        assert 1 <= cut.duration <= 8 and 0.03 < own[0].start - cut.start < 0.35 and 0.03 < cut.end - own[-1].end < 0.35
        assert (cut.recording_id, cut.supervisions[0].language) == ("talk", "en")
        assert -1 < cut.mean_log_probability < 0 and cut.no_speech_probability < 0.6
    references = [" ".join(sentence.text for sentence in each) for each in said]
    assert error_rates(references, map(text_of, cuts), ["en"] * len(cuts)).wer < 0.2


def test_fluent_speech_is_divided_between_sentences(heard, tmp_path):
    names = (SHORT_QUESTIONS * 3)[:15]
    sentences = write_talk(tmp_path / "in/talk.wav", *(item for name in names for item in (name, 0.02)))
    cuts = clips(tmp_path / "in", tmp_path, max_duration=10)
    assert sentences[-1].end > 30 and max(cut.duration for cut in cuts) <= 10
    assert [sentence for cut in cuts for sentence in said_in(cut, sentences)] == sentences


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("boil an", "peel an"), ("How many", "many"), ("a spider", "a big spider")],
)
def test_only_what_is_said_as_written_is_kept(heard, tmp_path, right, wrong):
    sentences = write_talk(tmp_path / "in/talk.wav", *DIALOGUE)
    book = (
        "CHAPTER I\n\nNobody reads this sentence aloud.\n" + "\n".join(each.text for each in sentences) + "\nThe end."
    )
    (tmp_path / "in/talk.txt").write_text("Words of the preface. " * 60_000 + book.replace(right, wrong))
    cuts = clips(tmp_path / "in", tmp_path)
    for cut in cuts:
        assert text_of(cut) in " ".join(
            each.text for each in sentences if cut.start < each.end and each.start < cut.end
        )
    kept = " ".join(map(text_of, cuts))
    assert right not in kept and all(each.text in kept for each in sentences if right not in each.text)
    assert "differs from the text" in " ".join(reasons(tmp_path))


def test_a_text_of_something_else_can_be_ignored(heard, tmp_path):
    write_talk(tmp_path / "in/talk.wav", *DIALOGUE)
    (tmp_path / "in/talk.txt").write_text("Show notes: the best of the week, and a word from our sponsor.")
    with pytest.raises(DataError, match=r"No clip could be kept.*--column text="):
        clips(tmp_path / "in", tmp_path)
    assert "spider" in text_of(clips(tmp_path / "in", tmp_path, options=CorpusOptions(columns={"text": None}))[0])


@pytest.mark.parametrize("source", ["rttm", "vtt", "supervisions"])
def test_no_clip_crosses_a_turn(heard, tmp_path, source):
    corpus = tmp_path / "in"
    sentences = write_talk(corpus / "my talk.wav", *DIALOGUE)
    if source == "rttm":
        lines = [f"SPEAKER my talk 1 {a:.2f} {b - a:.2f} <NA> <NA> {who} <NA> <NA>\n" for _, who, a, b in sentences]
        (corpus / "my talk.rttm").write_text("".join(lines))
    elif source == "vtt":
        cues = [f"00:{a:06.3f} --> 00:{b:06.3f}\n<v {who}>{text}\n\n" for text, who, a, b in sentences]
        (corpus / "my talk.vtt").write_text("WEBVTT\n\n" + "".join(cues))
    else:
        cut = Recording.from_file(corpus / "my talk.wav").to_cut()
        for text, who, a, b in sentences:
            cut.supervisions.append(SupervisionSegment(text, "my talk", a, b - a, text=text, speaker=who))
        corpus = CutSet.from_cuts([cut])
    cuts = clips(corpus, tmp_path)
    assert [said_in(cut, sentences) for cut in cuts] == [[each] for each in sentences]
    assert [cut.supervisions[0].speaker for cut in cuts] == [each.speaker for each in sentences]
    assert source == "rttm" or list(map(text_of, cuts)) == [each.text for each in sentences]


def test_numbered_speakers_are_told_apart_and_overlaps_left_out(heard, tmp_path):
    for name in "ab":
        sentences = write_talk(tmp_path / f"in/{name}.wav", *DIALOGUE)
        turns = [(0, 99, "SPEAKER_00"), (sentences[1].start, 1.5, "SPEAKER_01")]
        (tmp_path / f"in/{name}.rttm").write_text("".join("SPEAKER x 1 {} {} <NA> <NA> {}\n".format(*t) for t in turns))
    cuts = clips(tmp_path / "in", tmp_path)
    assert cuts.speakers == {"a-SPEAKER_00", "b-SPEAKER_00"} and "egg" not in " ".join(map(text_of, cuts))
    assert "overlap" in reasons(tmp_path)[0]


@pytest.mark.parametrize(
    ("scores", "reason"),
    [
        ({"finished": False}, "loops"),
        ({"mean_log_probability": -1.5}, "unsure"),
        ({"mean_log_probability": -1.5, "no_speech_probability": 0.9}, "over no speech"),
        ({"text": "Why"}, "wrote nothing"),
    ],
)
def test_bad_transcripts_are_rejected(heard, tmp_path, monkeypatch, scores, reason):
    write_talk(tmp_path / "talk.wav", "sky-question")
    transcript = Listener._transcript
    monkeypatch.setattr(Listener, "_transcript", lambda *given: replace(transcript(*given), **scores))
    with pytest.raises(DataError, match=reason):
        clips(tmp_path / "talk.wav", tmp_path)


def test_a_short_window_gets_the_language_of_the_recording(listener, monkeypatch):
    guesses = [("de", 0.99), ("cy", 0.95), ("nl", 0.6), ("en", 0.97)]
    found = [type("Decoded", (), {"language": code, "languages": np.array([chance])}) for code, chance in guesses]
    monkeypatch.setattr(listener._decoder, "listen", lambda audio: found)
    assert listener._languages(None, [25, 1, 10, 8], Counter()) == ["de", "de", "de", "en"]


def test_a_forced_text_is_as_likely_as_openai_whisper_finds_it():
    decoder, audio = load_decoder(TINY), torch.randn(50, 384, generator=torch.Generator().manual_seed(0))
    tokens = [50258, 50259, 50359, 50363, 1545, 307, 264, 5443]
    expected = decoder(torch.tensor([tokens]), audio[None])[0].log_softmax(1)[[5, 6], tokens[6:]].sum()
    found = ForcedDecoder(decoder, audio, tokens[:4]).log_probability(tokens[4:6], tokens[6:])
    assert found == pytest.approx(float(expected), abs=1e-2)


def test_a_recording_without_speech_is_named(heard, tmp_path):
    soundfile.write(tmp_path / "zeros.wav", np.zeros(3 * RATE), RATE)
    with pytest.raises(DataError, match="zeros: it gave no clip: it is silence"):
        clips(tmp_path / "zeros.wav", tmp_path)
    assert not heard
