"""Reading stored fields: damage, moves and augmentation are named, never passed on."""

import random
import shutil

import h5py
import numpy as np
import pytest
from lhotse import CutSet, Recording
from lhotse.utils import fastcopy

from lhotse_ext import DataError, extract, load_field, relocate
from lhotse_ext.store import fields
from lhotse_ext.store.hdf5 import close_files
from lhotse_ext.store.shards import store_arrays
from lhotse_samplers.planning.batches import Length
from lhotse_samplers.sources.lengths import length_of
from tests.support import contents, speech, write_cut, write_cuts


@pytest.fixture
def extracted(cuts, extractors, tmp_path):
    return extract(cuts, extractors, tmp_path / "out").to_eager()


def attach_file(cut, path, array):
    store_arrays(path, {"key": array})
    return fields.attach(cut, "snac", path, "key", array.shape, {"frame_shift": 2048 / 24000})


def test_no_frame_is_lost_at_any_duration(cuts, tmp_path):
    seeded = random.Random(0)
    for i in range(200):
        samples = seeded.randrange(1, 24000 * 40)
        array = np.arange(-(-samples // 2048) * 7, dtype=np.int16).reshape(-1, 7)
        cut = fastcopy(cuts[0], start=seeded.choice([0, 1234.5678]), duration=samples / 24000)
        cut = attach_file(cut, tmp_path / f"{i}.h5", array)
        assert np.array_equal(load_field(cut, "snac"), array) and np.array_equal(cut.load_snac(), array)


@pytest.mark.parametrize(("name", "shift", "padding"), [("snac", 2048 / 24000, -1), ("whisper", 0.02, 0)])
def test_parts_and_padding_are_counted_with_the_true_shift(extracted, name, shift, padding):
    for cut in extracted:
        whole = cut.load_custom(name)
        for view in (cut, cut.resample(16000), cut.move_to_memory(), fastcopy(cut, recording=None)):
            assert np.array_equal(load_field(view, name), whole)
        assert np.array_equal(load_field(cut.truncate(offset=2 * shift, duration=2 * shift), name), whole[2:4])
        assert np.array_equal(load_field(cut.truncate(offset=3.4 * shift), name), whole[3:])
        padded = load_field(cut.pad(cut.duration + 5 * shift, direction="left").pad(10), name)
        assert len(padded) == {"snac": 118, "whisper": 500}[name]
        assert np.array_equal(padded[5 : 5 + len(whole)], whole)
        assert (padded[:5] == padding).all() and (padded[5 + len(whole) :] == padding).all()


def test_the_samplers_frame_limit_holds_for_both_readers(extracted):
    seeded = random.Random(0)
    for cut in list(extracted) * 30:
        part = cut.truncate(offset=seeded.uniform(0, 0.25), duration=seeded.uniform(0.09, 1))
        padded = seeded.choice([cut, part]).pad(seeded.uniform(1.3, 3), direction=seeded.choice(["left", "both"]))
        for name in ("snac", "whisper"):
            counted = [length_of(view, Length(0, "frames", name)) for view in (cut, part, padded)]
            read = [max(len(load_field(view, name)), len(view.load_custom(name))) for view in (cut, part, padded)]
            assert counted[0] == read[0] and all(0 <= a - b <= 1 for a, b in zip(counted, read, strict=True))


def test_audio_saved_anew_or_split_into_channels(extracted, snac, tmp_path):
    cut = extracted[3]
    assert np.array_equal(load_field(cut.save_audio(tmp_path / "same.wav"), "snac"), cut.load_snac())
    stereo = write_cut(tmp_path / "stereo.wav", np.stack([speech(1, 16000), speech(1, 16000, 5)]), 16000)
    for changed in (
        cut.perturb_speed(1.1).save_audio(tmp_path / "faster.wav"),
        cut.truncate(offset=0.5).save_audio(tmp_path / "end.wav"),
        extract(CutSet.from_cuts([stereo]), {"snac": snac}, tmp_path / "stereo")[0].to_mono()[0],
    ):
        with pytest.raises(DataError, match="stale"):
            load_field(changed, "snac")


def test_folders_that_moved_together_are_mended_together(snac, whisper, tmp_path):
    first = extract(write_cuts(tmp_path / "old/audio", [0.4]), {"snac": snac}, tmp_path / "old/a")
    before = contents(extract(first, {"whisper": whisper}, tmp_path / "old/b"))
    (manifest,) = relocate((tmp_path / "old").rename(tmp_path / "new") / "b")
    assert contents(CutSet.from_file(manifest)) == before
    assert CutSet.from_file(manifest)[0].load_audio().shape == (1, 8820)


@pytest.mark.parametrize(
    "augment",
    [
        lambda cut, other: cut.perturb_speed(1.1),
        lambda cut, other: cut.perturb_speed(0.9),
        lambda cut, other: cut.perturb_volume(2),
        lambda cut, other: cut.perturb_volume(2).pad(3),
        lambda cut, other: cut.mix(other, snr=10),
        lambda cut, other: fastcopy(cut, duration=cut.duration + 0.2),
    ],
)
def test_a_field_made_stale_by_augmentation_is_refused(extracted, cuts, augment):
    with pytest.raises(DataError, match=r"'snac' of cut .* is stale"):
        load_field(augment(extracted[0], cuts[1]), "snac")


def test_augmentation_before_extraction_is_not_stale_even_through_shar(cuts, snac, tmp_path):
    louder = extract(cuts.perturb_volume(1.2), {"snac": snac}, tmp_path / "out")
    (tmp_path / "shar").mkdir()
    louder.to_shar(tmp_path / "shar", {"recording": "wav", "snac": "numpy"})
    assert np.array_equal(
        load_field(louder[0], "snac"), load_field(CutSet.from_shar(in_dir=tmp_path / "shar")[0], "snac")
    )
    with pytest.raises(DataError, match="stale"):
        load_field(louder[0].perturb_volume(1.2), "snac")


def test_a_missing_field(cuts):
    with pytest.raises(DataError, match="'clip0' has no field 'snac'"):
        load_field(cuts[0], "snac")


@pytest.mark.parametrize("load", [load_field, fields.load_field_through_hdf5])
def test_a_flipped_byte_anywhere_is_named_or_harmless(extracted, tmp_path, load):
    (shard,) = tmp_path.glob("out/shards/snac-*/*.h5")
    content, expected = shard.read_bytes(), [load_field(cut, "snac") for cut in extracted]
    in_codes = content.index(expected[3].tobytes()) + 5
    for position in [in_codes, *range(0, len(content), 17)]:
        close_files()
        shard.write_bytes(content[:position] + bytes([content[position] ^ 0x10]) + content[position + 1 :])
        named = []
        for cut, codes in zip(extracted, expected, strict=True):
            try:
                assert np.array_equal(load(cut, "snac"), codes)
            except DataError as error:
                assert f"{cut.id!r} is damaged" in str(error) and str(shard) in str(error)
                named.append(cut.id)
        assert named == ["clip3"] or position != in_codes


def test_a_manifest_that_disagrees_with_its_shard_is_named(extracted):
    extracted[0].snac.array.shape[0] += 1
    with pytest.raises(DataError, match=r"'clip0' is damaged \(its shape is"):
        load_field(extracted[0], "snac")


def test_open_files_are_bounded(cuts, tmp_path):
    before = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)
    for i in range(300):
        fields.load_field_through_hdf5(attach_file(cuts[0], tmp_path / f"{i}.h5", np.zeros((8, 7), np.int16)), "snac")
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) - before <= 128


def test_a_moved_folder_names_relocate_and_is_mended_by_it(cuts, extractors, tmp_path):
    inside = Recording.from_file(shutil.copytree(tmp_path / "audio", tmp_path / "out/audio") / "clip2.wav").to_cut()
    corpus = CutSet.from_cuts([cuts[0], cuts[1].pad(2, preserve_id=True), inside])
    before = contents(extract(corpus, extractors, tmp_path / "out"))
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    with pytest.raises(DataError, match="lhotse-ext relocate"):
        load_field(CutSet.from_file(moved / "cuts.jsonl.gz")[0], "snac")
    assert relocate(moved) == [moved / "cuts.jsonl.gz"]
    mended = CutSet.from_file(moved / "cuts.jsonl.gz")
    assert contents(mended) == before
    assert [cut.load_audio().shape[1] for cut in mended] == [cut.num_samples for cut in corpus]


def test_relocate_changes_nothing_in_an_incomplete_copy(extracted, tmp_path):
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy")
    next(copy.glob("shards/snac-*/*.h5")).unlink()
    with pytest.raises(DataError, match="'snac' of cut 'clip0', is missing"):
        relocate(copy)
    assert (copy / "cuts.jsonl.gz").read_bytes() == (tmp_path / "out/cuts.jsonl.gz").read_bytes()
    with pytest.raises(DataError, match=r"no job\.json"):
        relocate(tmp_path / "audio")
