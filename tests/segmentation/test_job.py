"""Resuming, sharing and refusing."""

import gzip
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lhotse import CutSet, Fbank

from lhotse_ext import extract, segment
from lhotse_ext.corpora import read_corpus
from lhotse_ext.segmentation import worker
from lhotse_ext.segmentation.outcomes import Outcome
from tests.segmentation.talks import SHORT_QUESTIONS, TINY, said_in, spans, text_of, write_talk
from tests.spoken import run
from tests.support import DEMO_CORPUS


@pytest.fixture
def corpus(tmp_path):
    write_talk(tmp_path / "in/train/a.wav", "sky-question", 2, "sky-answer")
    write_talk(tmp_path / "in/dev/b.flac", "spider-question")
    return tmp_path / "in"


def test_a_killed_run_goes_on_inside_a_recording(heard, tmp_path, monkeypatch):
    names = (SHORT_QUESTIONS * 2)[:8]
    sentences = write_talk(tmp_path / "talk.wav", *(item for name in names for item in (name, 0.6)))
    monkeypatch.setattr(worker, "_SECTION", 1)  # Sections are then four times the longest clip.
    write = Outcome.write

    def write_and_die(outcome, path):
        write(outcome, path)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Outcome, "write", write_and_die)
        segment(tmp_path / "talk.wav", tmp_path / "out", max_duration=4)
    assert not (tmp_path / "out/cuts.jsonl.gz").exists()
    heard.clear()
    cuts = segment(tmp_path / "talk.wav", tmp_path / "out", max_duration=4)
    assert 0 < sum(heard) < sentences[-1].end - 9
    assert [sentence for cut in cuts for sentence in said_in(cut, sentences)] == sentences
    assert spans(cuts) == spans(segment(tmp_path / "talk.wav", tmp_path / "unbroken", max_duration=4))


def test_a_rerun_does_only_what_is_new_and_keeps_edits(heard, corpus):
    out = corpus.parent / "out"
    first, second = segment(corpus / "train", out).to_eager()
    first.supervisions[0].text = "Corrected."
    CutSet.from_cuts([first]).to_file(out / "cuts.jsonl.gz")
    shutil.copy(corpus / "dev/b.flac", corpus / "train")
    heard.clear()
    cuts = segment(corpus / "train", out).to_eager()
    assert len(heard) == 1 and text_of(cuts[0]) == "Corrected." and second.id not in cuts.ids and len(cuts) == 2
    shorter = segment(corpus / "train", out, max_duration=4).to_eager()
    assert "so blue" in " ".join(map(text_of, shorter)) and max(cut.duration for cut in shorter) <= 4
    assert spans(segment(corpus / "train", out)) == spans(cuts)


def test_ranks_executors_and_worker_processes_give_the_same_parts(heard, corpus, tmp_path):
    assert segment(corpus, tmp_path / "ranks", rank=1, world_size=2) is None
    by_ranks = segment(corpus, tmp_path / "ranks", rank=0, world_size=2)
    assert len(heard) == 3 and list(by_ranks) == ["train", "dev"]
    with ThreadPoolExecutor(1) as executor:
        on_executor = segment(corpus, tmp_path / "executor", executor=executor)
    assert list(map(spans, by_ranks.values())) == list(map(spans, on_executor.values()))
    by_workers = segment(corpus, tmp_path / "workers", model=TINY, num_jobs=2)
    assert list(map(spans, by_ranks.values())) == list(map(spans, by_workers.values()))


def test_ranks_may_have_their_own_copies_of_the_audio(heard, corpus, tmp_path):
    copy = shutil.copytree(corpus, tmp_path / "copy", copy_function=shutil.copy)
    assert segment(copy, tmp_path / "out", rank=1, world_size=2) is None
    assert list(segment(corpus, tmp_path / "out", rank=0, world_size=2)) == ["train", "dev"] and len(heard) == 3


def test_moved_audio_is_not_heard_again_but_other_samples_are(heard, tmp_path):
    write_talk(tmp_path / "in/talk.wav", "sky-question", 3)
    (before,) = segment(tmp_path / "in", tmp_path / "out")
    heard.clear()
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    (after,) = segment(moved, tmp_path / "out")
    assert not heard and spans([after]) == spans([before]) and after.load_audio().any()
    write_talk(moved / "talk.wav", 3, "sky-question")
    assert segment(moved, tmp_path / "out", rank=1, world_size=2) is None  # The recording is the other rank's.
    (later,) = segment(moved, tmp_path / "out", rank=0, world_size=2)
    assert later.start > 2


def test_a_rank_waits_for_a_recording_that_another_has_just_begun_anew(heard, tmp_path, monkeypatch):
    write_talk(tmp_path / "in/talk.wav", "sky-question", 3)
    segment(tmp_path / "in", tmp_path / "out")
    write_talk(tmp_path / "in/talk.wav", 3, "sky-question")
    read = Outcome.read

    def read_before_the_other_rank(path):
        outcome = read(path)
        Outcome(outcome.format, "the other rank's stamp").write(path)
        return outcome

    monkeypatch.setattr(Outcome, "read", read_before_the_other_rank)
    assert segment(tmp_path / "in", tmp_path / "out", rank=1, world_size=2) is None


def test_bad_recordings_cost_only_themselves_and_the_rest_can_be_used(heard, corpus, tmp_path):
    (corpus / "train/cut off.wav").write_bytes((corpus / "train/a.wav").read_bytes()[:9000])
    shutil.copy(corpus / "dev/b.flac", corpus / "train/turns.flac")
    (corpus / "train/turns.rttm").write_text("0.0,2.5,ann\n")
    printed = run("segment", corpus, tmp_path / "out", "--model", TINY)
    assert re.search(r"Kept 1\d\.\d s of 1\d\.\d s", printed) and "s  silence, music or noise" in printed
    rejected = [json.loads(line) for line in (tmp_path / "out/rejected.jsonl").read_text().splitlines()]
    assert [(each["id"], each["part"]) for each in rejected] == [("cut off", "train"), ("turns", "train")]
    parts = extract(read_corpus(tmp_path / "out").parts, {"fbank": Fbank()}, tmp_path / "data")
    assert [len(cuts.to_eager()) for cuts in parts.values()] == [2, 1]


def test_wrong_calls_are_refused(heard, corpus, tmp_path):
    assert "--max-duration" in run("segment", corpus, tmp_path / "out", "--min-duration", "20", status=2)
    assert "pairs" in run("segment", DEMO_CORPUS, tmp_path / "out", status=2)
    assert "does not exist" in run("segment", tmp_path / "absent.mp3", tmp_path / "out", status=2)
    run("prepare", corpus, tmp_path / "out")
    assert "--overwrite" in run("segment", corpus, tmp_path / "out", status=2)
    assert "read and written" in run("segment", tmp_path / "out", tmp_path / "out", "--overwrite", status=2)
    assert not heard


def test_an_outcome_of_format_1_opens_and_a_damaged_one_is_done_again(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/segment-outcome-1.gz"
    outcome = Outcome.read(stored)
    assert outcome.is_finished and outcome.kept[0].text == "Why is the sky blue on a clear afternoon?"
    (tmp_path / "damaged.gz").write_bytes(gzip.compress(b"{}")[:-3])
    assert not Outcome.read(tmp_path / "damaged.gz").steps


def test_a_model_is_known_again_in_another_precision(listener):
    assert worker.Listener(TINY, device="cpu", precision="bfloat16").weights == listener.weights
