"""A merged folder has the cuts and arrays of its inputs, as plain Lhotse reads them, and needs none of them."""

import gzip
import shutil
import tarfile

import numpy as np
import pytest
from click.testing import CliRunner
from lhotse import AudioSource, CutSet, Fbank, FbankConfig, NumpyFilesWriter, SupervisionSegment, validate
from lhotse.supervision import AlignmentItem
from lhotse.utils import fastcopy

from lhotse_ext import ConfigError, DataError, allow_commands, analyze, extract, load_field, merge, relocate, split
from lhotse_ext.cli import main
from lhotse_ext.extractors.settings import ModelConfig
from lhotse_ext.reshaping.copying import ArrayCopier
from lhotse_ext.store import fields
from lhotse_ext.store.shards import store_arrays
from tests.extraction.kit import Samples, assert_fresh, change_one_sample, rows, run
from tests.support import files_of_at_most, speech, write_cut

RATE = 22050


def clips(folder, first=0, count=3, speaker="1"):
    """Any two calls give the same ids."""
    cuts = [write_cut(folder / f"{i}.wav", speech(0.3 + i / 10, RATE, first + i + 0.5), RATE) for i in range(count)]
    for cut in cuts:
        cut.id = cut.supervisions[0].id = cut.recording.id
        cut.supervisions[0].speaker = speaker
    return CutSet.from_cuts(cuts)


def dataset(tmp_path, name, first=0, fields=("a",), **options):
    run(clips(tmp_path / "sources" / f"{name}-audio", first, **options), tmp_path / "sources" / name, fields)
    return tmp_path / "sources" / name


def pairs(tmp_path, name, first):
    sides = {side: clips(tmp_path / f"{name}-{side}", first + 5 * i) for i, side in enumerate(["source", "target"])}
    run(sides, tmp_path / name)
    return tmp_path / name


def hand_over(tmp_path):
    """Delete the sources, and copy the folder as to another machine."""
    for path in (tmp_path / "out").rglob("*.*"):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert str(tmp_path / "sources").encode() not in content
    shutil.copytree(tmp_path / "out", tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "sources")
    shutil.rmtree(tmp_path / "out")
    (manifest,) = relocate(tmp_path / "moved")
    assert analyze(tmp_path / "moved").ready
    before = rows(manifest)
    cuts, computed = run(manifest, tmp_path / "moved")
    assert computed == 0 and rows(manifest) == before
    return cuts.to_eager()


def command(*arguments):
    return CliRunner().invoke(main, ["merge", *map(str, arguments)], catch_exceptions=False)


def test_the_folder_works_without_its_sources_and_colliding_ids_are_told_apart(tmp_path):
    result = command(dataset(tmp_path, "a"), dataset(tmp_path, "b", 10), tmp_path / "out", "--with-audio")
    assert result.exit_code == 0 and "6 cuts" in result.stdout and "--same-speakers" in result.stdout
    cuts = hand_over(tmp_path)
    assert_fresh(cuts)
    ids = ["0", "1", "2", "0-2", "1-2", "2-2"]
    assert [(cut.id, cut.recording.id, cut.supervisions[0].id) for cut in cuts] == [(each,) * 3 for each in ids]
    assert [cut.supervisions[0].speaker for cut in cuts] == ["1"] * 3 + ["1-2"] * 3
    validate(cuts)


@pytest.mark.parametrize("is_local", [True, False])
def test_a_folder_with_its_audio_does_not_say_where_a_model_was(tmp_path, is_local):
    model = str(tmp_path / "sources/model") if is_local else "owner/model"
    cuts = extract(clips(tmp_path / "sources/audio"), {"a": Samples(ModelConfig(model))}, tmp_path / "sources/a")
    cuts = cuts.to_eager()
    handed = merge(cuts, tmp_path / "out", with_audio=True).parts[""]
    assert {cut.a_info["model"] for cut in handed} == {None if is_local else model}
    assert (model in (tmp_path / "out/job.json").read_text()) != is_local
    assert {cut.a_info["model"] for cut in merge(cuts, tmp_path / "at-home").parts[""]} == {model}
    assert analyze(tmp_path / "out").ready and run(handed, tmp_path / "new")[1] == run(handed, tmp_path / "out")[1] == 0


def test_subsets_of_one_dataset_keep_their_speakers_and_a_cut_is_kept_once(tmp_path):
    cuts = CutSet.from_file(dataset(tmp_path, "a") / "cuts.jsonl.gz").to_eager()
    edited = fastcopy(cuts[0], supervisions=[fastcopy(cuts[0].supervisions[0], text="Something else")])
    merged = merge([cuts.subset(first=2), cuts.subset(last=2), CutSet.from_cuts([edited])], tmp_path / "out")
    assert [cut.supervisions for cut in merged.parts[""]] == [cut.supervisions for cut in cuts]
    assert [(each.id, "another text" in each.reason) for each in merged.rejected] == [("0", True)]
    shutil.rmtree(tmp_path / "sources/a")
    assert_fresh(merged.parts[""], count=3)
    assert run(merged.parts[""], tmp_path / "out")[1] == 0
    joined = merge([tmp_path / "out", dataset(tmp_path, "b", 10)], tmp_path / "joined", same_speakers=True)
    assert joined.parts[""].speakers == {"1"}


def test_namesakes_stay_in_one_part_and_count_as_shared(tmp_path):
    days = [clips(tmp_path / f"day-{day}", 10 * day, count=4) for day in range(3)]
    for cuts in days:
        for cut, name in zip(cuts, ["ann", "bo", "cy", "di"], strict=True):
            cut.supervisions[0].speaker = name
    merge(days[1:], tmp_path / "later")
    assert len(merge([days[0], tmp_path / "later"], tmp_path / "out").parts[""].speakers) == 12
    for seed in range(3):
        result = split(tmp_path / "out", tmp_path / f"parts-{seed}", test=3, seed=seed)
        train, test = ({name[:2] for name in result.parts[part].speakers} for part in ("train", "test"))
        assert result.kept_apart == "speakers" and not train & test
    merge([{"train": days[0]}, {"test": days[1].subset(first=1)}], tmp_path / "shared")
    parts = analyze(tmp_path / "shared").to_dict()["parts"]
    assert parts["train"]["speakers"]["shared"]["test"]["names"] == ["ann"]
    assert parts["test"]["speakers"]["shared"]["train"]["names"] == ["ann-2"]


def test_two_conversations_about_one_clip_are_both_kept(tmp_path):
    cut = clips(tmp_path / "audio")[0]
    asked = [CutSet.from_cuts([cut.with_custom("messages", [{"role": "user", "content": text}])]) for text in "ABA"]
    merged = merge(asked, tmp_path / "out")
    assert list(merged.parts[""].ids) == ["0", "0-2"] and not merged.rejected


def test_pairs_are_renamed_and_rejected_together(tmp_path):
    first, second = pairs(tmp_path, "a", 0), pairs(tmp_path, "b", 20)
    change_one_sample(tmp_path / "b-target/1.wav")
    merged = merge([first, first, second / "cuts_target.jsonl.gz", second / "cuts_source.jsonl.gz"], tmp_path / "out")
    for cuts in merged.parts.values():
        assert list(cuts.ids) == ["0", "1", "2", "0-3", "2-3"]
        assert_fresh(cuts, count=5)
    assert [(each.id, "replaced" in each.reason) for each in merged.rejected] == [("1", True)]
    with pytest.raises(ConfigError, match="Pairs cannot be merged with single cuts"):
        merge([first, dataset(tmp_path, "c")], tmp_path / "other")


def test_held_out_cuts_stay_held_out_and_their_training_copies_go(tmp_path):
    run({"train": clips(tmp_path / "x", 10), "dev": clips(tmp_path / "y", count=1)}, tmp_path / "split")
    copy = dataset(tmp_path, "copy")  # Its first clip is the held-out one, in another file.
    merged = merge(
        [copy, tmp_path / "split/cuts_dev.jsonl.gz", tmp_path / "split/cuts_train.jsonl.gz"], tmp_path / "out"
    )
    assert {part: list(cuts.ids) for part, cuts in merged.parts.items()} == {
        "train": ["1", "2", "0", "1-2", "2-2"],
        "dev": ["0"],
    }
    assert [(each.id, each.part) for each in merged.rejected] == [("0", "train")]
    assert analyze(tmp_path / "out").ready


def test_fields_that_do_not_go_together_are_refused_before_anything_is_written(tmp_path):
    for name, filters in (("x", 40), ("y", 80)):
        extract(clips(tmp_path / f"{name}-audio"), {"a": Fbank(FbankConfig(num_filters=filters))}, tmp_path / name)
    one, both = dataset(tmp_path, "one"), dataset(tmp_path, "both", 10, ("a", "b"))
    for inputs, problem in [("xy", "num_filters was 40"), (["x", one], "different weights"), ([one, both], "'b'")]:
        result = command(*(tmp_path / each for each in inputs), tmp_path / "out")
        assert result.exit_code == 2 and problem in result.stderr and not (tmp_path / "out").exists()

    dropped = merge([one, both], tmp_path / "dropped", partial_fields="drop").parts[""]
    assert {key for cut in dropped for key in cut.custom} == {"a", "a_info"} and analyze(tmp_path / "dropped").ready
    kept = merge([one, both], tmp_path / "kept", partial_fields="keep").parts[""]
    assert [cut.has_custom("b") for cut in kept] == [False] * 3 + [True] * 3
    assert_fresh(run(kept, tmp_path / "kept", ("a", "b"))[0], "b")


@pytest.mark.parametrize(("name", "subtype"), [("a.wav", "PCM_16"), ("a.flac", "PCM_24"), ("a.mp3", None)])
@pytest.mark.parametrize("is_little", [True, False])
def test_a_long_recording_is_copied_once_or_gives_exact_excerpts(tmp_path, name, subtype, is_little):
    sound = np.stack([speech(30, RATE), speech(30, RATE, 40)])
    whole = write_cut(tmp_path / "sources" / name, sound, RATE, subtype=subtype)
    cuts = []
    for number, start in enumerate([3.1234, 17.0] if is_little else [0, 12.5]):
        duration, channel = 0.2003 if is_little else 9, [[0, 1], 1][number]
        words = {"word": [AlignmentItem("Word", start + 0.05, 0.1)]}
        said = SupervisionSegment(f"{number}", "a", 0, duration, channel, text="Word", alignment=words)
        cut = whole if number == 0 else whole.to_mono()[1]
        cuts.append(
            fastcopy(
                cut, id=f"{number}", start=start, duration=duration, supervisions=[said], recording=whole.recording
            )
        )
    before = run(CutSet.from_cuts(cuts), tmp_path / "sources/a")[0].to_eager()
    expected = [(cut.load_a(), cut.load_audio()) for cut in before]
    merge(tmp_path / "sources/a", tmp_path / "out", with_audio=True)
    after = hand_over(tmp_path)
    validate(after)
    for old, new, (array, audio) in zip(before, after, expected, strict=True):
        assert np.array_equal(new.load_a(), array) and np.array_equal(load_field(new, "a"), array)
        assert new.load_audio().shape == audio.shape and (not subtype or np.array_equal(new.load_audio(), audio))
        assert new.supervisions[0].alignment["word"][0].start == pytest.approx(new.start + 0.05)
        assert new.custom.get("excerpt_of") == ({"recording": "a", "start": old.start} if is_little else None)
    assert len(list(tmp_path.glob("moved/audio/*/*"))) == (2 if is_little else 1)


def test_audio_from_tars_commands_and_mixes_becomes_files(tmp_path):
    cuts = list(clips(tmp_path / "sources/audio", count=4))
    with tarfile.open(tmp_path / "sources/a.tar", "w") as tar:
        tar.add(tmp_path / "sources/audio/0.wav", "0.wav")
    cuts[0].recording.sources = [AudioSource("url", [0], f"{tmp_path}/sources/a.tar/0.wav")]
    cuts[0].custom = {"tar_offset": 0}
    cuts[1].recording.sources = [AudioSource("command", [0], f"cat {tmp_path}/sources/audio/1.wav")]
    cuts[2] = cuts[2].pad(1)
    with allow_commands():
        run(CutSet.from_cuts(cuts), tmp_path / "sources/a")
    assert command(tmp_path / "sources/a", tmp_path / "out", "--with-audio").exit_code == 2
    assert command(tmp_path / "sources/a", tmp_path / "out", "--with-audio", "--run-commands").exit_code == 0
    assert_fresh(hand_over(tmp_path), count=4)


def test_windows_padding_shar_and_lhotses_own_storage_keep_their_values(tmp_path):
    with NumpyFilesWriter(tmp_path / "features") as storage:
        fbank = Fbank(FbankConfig(RATE, frame_shift=0.02))
        cuts = [cut.compute_and_store_features(fbank, storage) for cut in clips(tmp_path / "audio")]
    cuts = run(CutSet.from_cuts(cuts), tmp_path / "a")[0].to_eager()
    (tmp_path / "shar").mkdir()
    cuts.drop_features().to_shar(tmp_path / "shar", {"recording": "wav", "a": "numpy"})
    changed = [*cuts[2].cut_into_windows(0.25), cuts[1].pad(1), cuts[0]]
    expected = [(load_field(cut, "a"), cut.load_features(), cut.load_audio()) for cut in changed]
    merged = merge(CutSet.from_cuts(changed), tmp_path / "out", with_audio=True).parts[""]
    unpacked = merge(tmp_path / "shar", tmp_path / "unpacked").parts[""]
    for name in ("a", "audio", "shar", "features"):
        shutil.rmtree(tmp_path / name)
    for cut, values in zip(merged, expected, strict=True):
        assert all(map(np.array_equal, (load_field(cut, "a"), cut.load_features(), cut.load_audio()), values))
    assert_fresh(unpacked, count=3)


def test_arrays_of_cuts_without_audio_do_not_collide(tmp_path):
    cut, inputs = clips(tmp_path / "audio")[0].drop_supervisions(), []
    for value in (1, 2):
        store_arrays(path := tmp_path / f"{value}.h5", {"0": np.full((3, 7), value, np.int16)})
        bare = fields.attach(fastcopy(cut, recording=None), "snac", path, "0", (3, 7), {"frame_shift": 0.1})
        inputs.append(CutSet.from_cuts([bare]))
    merged = merge(inputs, tmp_path / "out", with_audio=True).parts[""]
    assert [load_field(cut, "snac").max() for cut in merged] == [1, 2]


def test_a_damaged_array_costs_its_cut_and_a_lost_dataset_the_run(tmp_path):
    source = dataset(tmp_path, "a")
    (shard,) = source.glob("shards/*/*.h5")
    change_one_sample(shard)
    merged = merge(source, tmp_path / "out", with_audio=True)
    assert len(merged.rejected) == 1 and "damaged" in merged.rejected[0].reason
    shard.unlink()
    result = command(dataset(tmp_path, "b", 10, count=5), source, tmp_path / "other")
    assert result.exit_code == 1 and "relocate" in result.stderr and not list(tmp_path.glob("other/cuts*"))
    assert_fresh(hand_over(tmp_path), count=2)


def test_only_sound_audio_is_copied(tmp_path):
    cuts = clips(tmp_path / "audio", count=4)
    (tmp_path / "audio/1.wav").write_text("No audio at all")
    (tmp_path / "audio/2.wav").unlink()
    merged = merge(cuts, tmp_path / "out", with_audio=True)
    assert [each.id for each in merged.rejected] == ["1", "2"] and len(list(tmp_path.glob("out/audio/*/*"))) == 2
    assert str(tmp_path) not in (tmp_path / "out/rejected.jsonl").read_text()


def test_a_source_spares_the_mixes_that_a_merge_points_at(tmp_path):
    cuts = clips(tmp_path / "audio")
    run(cuts.pad(duration=1).to_eager(), tmp_path / "a")
    merged = merge(tmp_path / "a", tmp_path / "out").parts[""]
    run(cuts, tmp_path / "a", remove_unused=True)
    assert_fresh(merged, count=3)


def test_a_full_temporary_folder_is_named(tmp_path):
    cut = clips(tmp_path / "audio")[0]
    cuts = CutSet.from_cuts(fastcopy(cut, id=f"c{i}", custom={"note": "x" * 100_000}) for i in range(50))
    with files_of_at_most(100_000), pytest.raises(DataError, match="TMPDIR"):
        merge(cuts, tmp_path / "out")
    assert len(merge(cuts, tmp_path / "out").parts[""].to_eager()) == 50


def test_a_rerun_goes_on_and_never_loses_a_cut(tmp_path, monkeypatch):
    first, second, out = dataset(tmp_path, "a"), dataset(tmp_path, "b", 10), tmp_path / "out"

    def copy_rest(self, row):
        if row["id"] == "2":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ArrayCopier, "copy_rest", copy_rest)
        assert command(first, out, "--with-audio").exit_code == 130
    with pytest.raises(DataError, match="not finished"):
        analyze(out)
    shards = set(out.glob("shards/*/*"))
    merge(first, out, with_audio=True)
    assert set(out.glob("shards/*/*")) == shards
    merge([first, second], out, with_audio=True)
    manifest = rows(out / "cuts.jsonl.gz")
    refused = [(second, out, "--with-audio"), (first, second, out), (out, first, out), (first, second)]
    assert [command(*arguments).exit_code for arguments in refused] == [2] * 4
    shutil.rmtree(tmp_path / "sources/b-audio")
    assert command(first, second, out, "--with-audio").exit_code == 1
    assert rows(out / "cuts.jsonl.gz") == manifest
    assert_fresh(hand_over(tmp_path))
