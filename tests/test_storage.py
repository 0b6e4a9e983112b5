"""The shortcut into a shard gives what h5py gives, or nothing."""

import random

import h5py
import numpy as np
import pytest

from lhotse_ext import analyze, extract, load_field
from lhotse_ext.store import hdf5
from lhotse_ext.store.fields import all_finite
from lhotse_ext.store.shards import ShardWriter, store_arrays
from tests.support import files_of_at_most

ALL = slice(None)


def write(path, arrays):
    store_arrays(path, arrays)
    return str(path)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int16", "int64", "uint8"])
def test_any_rows_of_any_array_equal_h5pys(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(hdf5, "_CHUNK_BYTES", 500)
    seeded, values = random.Random(0), np.random.default_rng(0)
    shapes = [(seeded.randint(1, 200), *seeded.choice([(), (1,), (7,), (3, 2)])) for _ in range(100)]
    arrays = {f"ключ{i}": values.integers(200, size=shape[::-1]).astype(dtype).T for i, shape in enumerate(shapes)}
    path = write(tmp_path / "a.h5", arrays)
    with h5py.File(path) as file:
        for key, array in arrays.items():
            start = seeded.randrange(len(array))
            for rows in (ALL, slice(start, None), slice(start, start + seeded.randint(1, 90))):
                found = hdf5.read_through_index(path, key, array.shape, rows)
                np.testing.assert_array_equal(found, file[key][rows], strict=True)
                assert np.array_equal(found, array[rows]) and found.flags.writeable


@pytest.mark.parametrize("size", [1, 2, 3, 4095, 4096, 4098, 50_001, 1_500_001])
def test_the_chunks_and_their_checksums_are_hdf5s_own(tmp_path, size):
    arrays = {str(byte): np.full(size, byte, np.uint8) for byte in (0, 1, 255)}  # 0 and 65,535 are special sums.
    arrays["random"] = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    with h5py.File(write(tmp_path / "a.h5", arrays)) as ours, h5py.File(tmp_path / "b.h5", "w") as theirs:
        for key, array in arrays.items():
            expected = theirs.create_dataset(key, data=array, chunks=ours[key].chunks, fletcher32=True)
            for first in range(0, size, expected.chunks[0]):
                assert ours[key].id.read_direct_chunk((first,)) == expected.id.read_direct_chunk((first,))


def test_a_shard_of_more_arrays_than_hdf5_caches_opens_in_h5py(tmp_path):
    arrays = {f"{i:024x}": np.full((1 + i % 140, 2), i, np.int16) for i in range(1500)}
    writer = ShardWriter(tmp_path)
    (path,) = {writer.add(key, array) for key, array in arrays.items()}
    writer.commit()
    with h5py.File(path) as file:
        assert all(np.array_equal(file[key], array) for key, array in arrays.items())


@pytest.mark.parametrize("room", [0, 3000, 200_000, 1_000_000])
def test_a_full_disk_is_reported_and_leaves_nothing(tmp_path, room):
    writer = ShardWriter(tmp_path)
    with files_of_at_most(room), pytest.raises(OSError, match="too large"):
        for i in range(2500):
            writer.add(f"{i:024x}", np.ones(100, np.int16))
        writer.commit()
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_reported_though_hdf5_misses_what_it_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5, "_CACHE_BYTES", 1 << 13)
    with files_of_at_most(3000), pytest.raises(OSError, match="too large"):
        store_arrays(tmp_path / "a.h5", {f"{i * 7919 % 1009:024x}": np.ones(9) for i in range(1000)})
    assert not list(tmp_path.iterdir())


def test_half_precision_is_finite_exactly_where_numpy_says_so():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert all_finite(values[np.isfinite(values)])
    assert not any(all_finite(np.array([1, each, -1], np.float16)) for each in values[~np.isfinite(values)])


def test_a_flipped_bit_anywhere_never_gives_other_values(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5, "_CHUNK_BYTES", 40)
    array = np.arange(56, dtype=np.int16).reshape(8, 7)
    path = write(tmp_path / "a.h5", {"a": array, "b": array + 1})
    content, refused = (tmp_path / "a.h5").read_bytes(), 0
    for at in [at for at in range(len(content)) if any(content[max(0, at - 8) : at + 1])]:
        for bit in (0x01, 0x80):
            (tmp_path / "a.h5").write_bytes(content[:at] + bytes([content[at] ^ bit]) + content[at + 1 :])
            for rows in (ALL, slice(6, 8)):
                found = hdf5.read_through_index(path, "a", array.shape, rows)
                assert found is None or np.array_equal(found, array[rows])
                refused += found is None
    assert refused > 2 * array.nbytes


def test_what_the_table_lacks_is_read_through_hdf5(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5, "_REACH", 1)  # Every collision now leaves an array out.
    arrays = {str(i): np.full(3, i, np.int16) for i in range(50)} | {"double": np.ones(3)}
    path = write(tmp_path / "a.h5", arrays)
    assert 1 < sum(hdf5.read_through_index(path, key, (3,), ALL) is None for key in arrays) < 25
    assert all(np.array_equal(hdf5.read_array(path, key, (3,), ALL), array) for key, array in arrays.items())


@pytest.mark.parametrize("edit", ["in place", "replaced", "swapped"])
def test_a_file_edited_with_h5py_gives_its_new_values(tmp_path, edit):
    path = write(tmp_path / "a.h5", {"a": np.zeros(5, np.float32), "b": np.ones(5, np.float32)})
    with h5py.File(path, "r+") as file:
        if edit == "in place":
            file["a"][:] = 1
        else:
            del file["a"]
            file["a"] = file["b"] if edit == "swapped" else file["b"][:]
    assert hdf5.read_array(path, "a", (5,), ALL).tolist() == [1] * 5


def test_analyze_finds_damage_that_the_shortcut_passes_by(cuts, snac, tmp_path):
    cut = extract(cuts, {"snac": snac}, tmp_path / "out")[0]
    expected, (shard,) = load_field(cut, "snac"), tmp_path.glob("out/shards/*/*.h5")
    assert "unreadable" not in analyze(tmp_path / "out").to_text()
    shard.write_bytes(bytes(8) + shard.read_bytes()[8:])
    assert np.array_equal(load_field(cut, "snac"), expected)
    assert "is damaged" in analyze(tmp_path / "out").to_text()
