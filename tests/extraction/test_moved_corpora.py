"""Audio is known by its samples: moving or copying it computes nothing, and replacing it is always noticed."""

import os
import shutil
import tarfile

import pytest
from lhotse import AudioSource, CutSet
from lhotse.utils import fastcopy

from lhotse_ext import DataError, load_field, relocate
from lhotse_ext.extraction import reading
from lhotse_ext.store.freshness import audio_changed
from lhotse_ext.store.keys import audio_key
from lhotse_ext.store.rows import row_or_cut
from tests.extraction.kit import as_manifest, assert_fresh, change_one_sample, in_folder, rows, run


def copy_afresh(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)


def copy_and_delete(source, target):
    copy_afresh(source, target)
    shutil.rmtree(source)


@pytest.mark.parametrize("move", [os.rename, copy_afresh, copy_and_delete])
def test_a_moved_or_copied_corpus_computes_only_what_was_replaced(cuts, tmp_path, move, monkeypatch, capsys):
    run(cuts, tmp_path / "out", ["a", "b"])
    move(tmp_path / "audio", tmp_path / "new")
    change_one_sample(tmp_path / "new/clip4.wav")
    moved = as_manifest(in_folder(cuts, tmp_path / "new"), tmp_path / "moved.jsonl")
    result, computed = run(moved, tmp_path / "out", ["a", "b"])
    assert computed == 2 and "5 cuts were recognised" in capsys.readouterr().err
    assert_fresh(result)
    monkeypatch.setattr(reading, "read_cut", None)  # They are recognised once and for all.
    assert_fresh(run(moved, tmp_path / "out", ["a"])[0], "b")


def test_a_field_is_added_after_a_copy_and_the_others_stay(cuts, tmp_path):
    run(cuts, tmp_path / "out")
    copy_afresh(tmp_path / "audio", tmp_path / "new")
    result, computed = run(in_folder(cuts, tmp_path / "new"), tmp_path / "out", ["b"])
    assert computed == 6
    assert_fresh(result, "a")


def test_another_corpus_with_the_same_names_sizes_and_times_is_computed(cuts, tmp_path):
    run(cuts, tmp_path / "out")
    path = (tmp_path / "audio").rename(tmp_path / "new") / "clip1.wav"
    before = path.stat()
    change_one_sample(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_fresh(run(in_folder(cuts, tmp_path / "new"), tmp_path / "out")[0])


@pytest.mark.parametrize("move", [os.rename, copy_afresh])
def test_arrays_without_digests_are_recognised_through_the_manifest(cuts, tmp_path, move):
    run(cuts, tmp_path / "out")
    for added_since in ("digests", "written"):  # This leaves the folder as the first release wrote it.
        shutil.rmtree(tmp_path / "out" / added_since)
    assert run(cuts, tmp_path / "out")[1] == 0
    move(tmp_path / "audio", tmp_path / "new")
    change_one_sample(tmp_path / "new/clip4.wav")
    result, computed = run(in_folder(cuts, tmp_path / "new"), tmp_path / "out")
    assert computed == 1
    assert_fresh(result)
    (tmp_path / "new").rename(tmp_path / "newer")
    assert run(in_folder(cuts, tmp_path / "newer"), tmp_path / "out")[1] == 0


def test_a_path_that_leads_through_a_link_and_back(cuts, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/link").symlink_to(tmp_path / "audio")
    cuts[0].recording.sources[0].source = f"{tmp_path}/elsewhere/link/../audio/clip0.wav"
    run(cuts, tmp_path / "out")
    change_one_sample(tmp_path / "audio/clip0.wav")
    assert_fresh(run(cuts, tmp_path / "out")[0])


def test_a_replaced_tar_computes_the_members_that_differ_and_moves_with_its_folder(cuts, tmp_path):
    def pack():
        with tarfile.open(tmp_path / "out/shard.tar", "w") as tar:
            tar.add(tmp_path / "audio", "clips")

    (tmp_path / "out").mkdir()
    pack()
    for cut in cuts:
        cut.recording.sources = [AudioSource("url", [0], f"{tmp_path}/out/shard.tar/clips/{cut.id}.wav")]
    run(cuts, tmp_path / "out")
    change_one_sample(tmp_path / "audio/clip2.wav")
    pack()
    assert run(cuts, tmp_path / "out")[1] == 1
    (manifest,) = relocate((tmp_path / "out").rename(tmp_path / "moved"))
    assert_fresh(CutSet.from_file(manifest))


def test_a_row_has_the_key_of_its_cut(cuts, tmp_path):
    first, second = cuts[0], cuts[1]
    kinds = [first, first.truncate(offset=0.1), fastcopy(first, recording=None), first.perturb_volume(2), first.pad(2)]
    kinds += [first.mix(second), first.resample(8000)]
    lines = as_manifest(CutSet.from_cuts(kinds), tmp_path / "kinds.jsonl").read_bytes().splitlines()
    keys = [audio_key(row_or_cut(line), tmp_path) for line in lines]
    assert keys == [audio_key(cut, tmp_path) for cut in kinds] and len(set(keys)) == len(kinds)
    assert isinstance(row_or_cut(lines[0]), dict)


def test_whether_the_audio_has_changed_since_extraction(cuts, tmp_path):
    result = list(run(cuts, tmp_path / "out")[0])
    os.utime(tmp_path / "audio/clip0.wav", (0, 0))
    change_one_sample(tmp_path / "audio/clip1.wav")
    (tmp_path / "audio/clip2.wav").unlink()
    assert [audio_changed(cut, "a") for cut in result] == [False, True, False, False, False, False]
    assert not audio_changed(result[3].truncate(offset=0.2), "a") and not audio_changed(cuts[1], "a")


@pytest.mark.parametrize("move", [os.rename, shutil.copytree])
def test_every_manifest_in_a_recipes_folder_is_relocated(cuts, tmp_path, move):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(tmp_path / "audio", old / "prepared/audio")
    prepared = as_manifest(in_folder(cuts, old / "prepared/audio"), old / "prepared/cuts.jsonl.gz")
    run(prepared, old / "extracted")[0].to_file(old / "aligned.jsonl")
    move(old, new)
    manifests = relocate(new)
    shutil.rmtree(old, ignore_errors=True)
    assert set(manifests) == {new / "prepared/cuts.jsonl.gz", new / "extracted/cuts.jsonl.gz", new / "aligned.jsonl"}
    assert_fresh(CutSet.from_file(new / "aligned.jsonl"))
    assert run(new / "prepared/cuts.jsonl.gz", new / "extracted")[1] == 0
    assert not (new / "extracted/before-extraction").exists()


def test_a_manifest_without_fields_follows_the_audio_beside_it(cuts, tmp_path):
    shutil.copytree(tmp_path / "audio", tmp_path / "old/audio")
    as_manifest(in_folder(cuts, tmp_path / "old/audio"), tmp_path / "old/clean.jsonl.gz")
    (manifest,) = relocate((tmp_path / "old").rename(tmp_path / "new") / "clean.jsonl.gz")
    assert rows(manifest)[0]["recording"]["sources"][0]["source"] == str(tmp_path / "new/audio/clip0.wav")


def test_unused_shards_are_removed_only_on_request(cuts, tmp_path, capsys):
    clips, folder = list(cuts), tmp_path / "out"
    (gone, _) = run(CutSet.from_cuts([clips[0], clips[1].pad(2)]), folder)[0]
    rest = CutSet.from_cuts(clips[2:])
    run(rest, folder)
    assert len(load_field(gone, "a")) == 31
    result, computed = run(rest, folder, remove_unused=True)
    assert computed == 0 and "Removed 2 unused files" in capsys.readouterr().err
    assert len(list(folder.glob("shards/*/*"))) == 2 and not list(folder.glob("mixes/*/*"))
    assert_fresh(result, count=4)
    with pytest.raises(DataError, match="does not exist"):
        load_field(gone, "a")
    assert run(cuts, folder)[1] == 2
