"""A new folder copies the arrays that its cuts carry, if computing them would give the same."""

import shutil

import pytest
from lhotse import CutSet
from lhotse.utils import fastcopy

from lhotse_ext import WhisperExtractor, WhisperExtractorConfig, extract
from lhotse_ext.extraction import worker
from lhotse_ext.store import freshness
from tests.extraction.kit import Samples, assert_fresh, change_one_sample, in_folder, replace_unseen, run
from tests.support import contents


def test_no_audio_is_read_and_the_old_folder_can_go(cuts, tmp_path, monkeypatch):
    run(cuts, tmp_path / "old")
    with monkeypatch.context() as patch:
        for module in (worker, freshness):
            patch.delattr(module, "read_cut")
        taken, computed = run(tmp_path / "old/cuts.jsonl.gz", tmp_path / "new", ("a", "renamed"))
    shutil.rmtree(tmp_path / "old")
    assert computed == 0
    assert_fresh(taken)
    assert_fresh(taken, "renamed")
    shutil.copytree(tmp_path / "audio", tmp_path / "copy")
    assert run(in_folder(cuts, tmp_path / "copy"), tmp_path / "new")[1] == 0


def test_digests_do_not_pile_up_in_memory(cuts, tmp_path, monkeypatch):
    old, written = run(cuts, tmp_path / "old")[0], []
    monkeypatch.setattr(worker, "_COMMIT_CLIPS", 2)
    monkeypatch.setattr(worker, "record_digests", lambda folder, records: written.append(len(records)))
    assert_fresh(run(old, tmp_path / "new")[0])
    assert sum(written) == 6 and max(written) < 6


def test_only_arrays_that_are_still_right_are_taken(cuts, tmp_path):
    old = list(run(cuts, tmp_path / "old")[0])
    shutil.copytree(tmp_path / "audio", tmp_path / "copy")
    old[0] = fastcopy(old[0], recording=in_folder(cuts, tmp_path / "copy")[0].recording)  # This one is still right.
    old[1] = old[1].truncate(duration=0.5)
    old[2] = fastcopy(old[2], custom=old[5].custom)
    replace_unseen(tmp_path / "audio/clip3.wav")
    taken, computed = run(CutSet.from_cuts(old), tmp_path / "new")
    assert computed == 3
    assert_fresh(taken)


def test_arrays_are_taken_while_their_audio_is_offline_and_checked_when_it_is_back(cuts, tmp_path):
    old = list(run(cuts, tmp_path / "old")[0])
    old[1] = old[1].truncate(duration=0.5)
    (tmp_path / "audio").rename(tmp_path / "away")
    taken, computed = run(CutSet.from_cuts(old), tmp_path / "new")
    assert computed == 0 and contents(taken) == contents([old[0], *old[2:]])
    (tmp_path / "away").rename(tmp_path / "audio")
    change_one_sample(tmp_path / "audio/clip3.wav")
    taken, computed = run(CutSet.from_cuts(old), tmp_path / "new")
    assert computed == 2
    assert_fresh(taken)


def test_damaged_arrays_and_those_of_another_model_are_computed(cuts, tmp_path):
    class Other(Samples):
        name = "other"

    old = run(cuts, tmp_path / "old")[0]
    change_one_sample(next(tmp_path.glob("old/shards/*/*.h5")))
    taken, computed = run(old, tmp_path / "new")
    assert computed == 1
    assert_fresh(taken)
    extract(old, {"a": (other := Other())}, tmp_path / "other")
    assert other.clips == 6


@pytest.mark.parametrize(("precision", "is_taken"), [("auto", True), ("float32", False)])
def test_the_default_precision_takes_what_a_gpu_made(cuts, whisper_checkpoint, tmp_path, precision, is_taken):
    def whisper(precision):
        config = WhisperExtractorConfig(whisper_checkpoint, "cpu", precision=precision, backend="torch", window="thin")
        return {"whisper": WhisperExtractor(config)}

    old = extract(cuts.subset(first=1), whisper("float16"), tmp_path / "old")
    assert (contents(extract(old, whisper(precision), tmp_path / "new")) == contents(old)) == is_taken
