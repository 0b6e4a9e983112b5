"""Splitting: the sizes, what stays together, what is refused, and that the other stages accept the result."""

import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from lhotse import AudioSource, CutSet, MonoCut, Recording, SupervisionSegment
from lhotse.utils import fastcopy

from lhotse_ext import ConfigError, DataError, HeldOut, analyze, extract, load_field, prepare, relocate, split
from lhotse_ext.cli import main
from lhotse_ext.training.data import read_pair_splits, read_splits
from tests.extraction.kit import Samples, run
from tests.support import DEMO_CORPUS, speech, write_cut


def clip(name, file=None, start=0.0, seconds=2.0, speaker=None):
    """A cut of an hour's recording that does not exist."""
    source = AudioSource("file", [0], f"/absent/{file or name}.wav")
    recording = Recording(file or name, [source], 16000, 16000 * 3600, 3600.0)
    supervision = SupervisionSegment(name, recording.id, 0, seconds, text="Text", speaker=speaker)
    return MonoCut(name, start, seconds, 0, [supervision], recording=recording)


def corpus(count=200, speakers=0, recordings=0, prefix="c"):
    return CutSet.from_cuts(
        clip(
            f"{prefix}{i}",
            f"{prefix}-long{i % recordings}" if recordings else None,
            start=5.0 * i,
            seconds=2 + i / 1000,
            speaker=f"{prefix}-voice{i % speakers}" if speakers else None,
        )
        for i in range(count)
    )


def folder_of(path, **parts):
    path.mkdir()
    for part, cuts in parts.items():
        CutSet.from_cuts(cuts).to_file(path / f"cuts_{part}.jsonl.gz")
    return path


def ids(result):
    return {part: sorted(CutSet.from_file(path).ids) for part, path in result.manifests.items()}


def are_apart(result, key):
    found = [set(map(key, cuts)) for cuts in result.parts.values()]
    return len(set().union(*found)) == sum(map(len, found))


def speaker(cut):
    return cut.supervisions[0].speaker


@pytest.mark.parametrize(("size", "count"), [("10%", 20), (0.1, 20), ("1min", 28), ("0.01h", 17), (7, 7), ("33", 33)])
def test_sizes_are_met_and_every_cut_comes_once(tmp_path, size, count):
    found = ids(split(corpus(), tmp_path, dev=size, test=5))
    assert abs(len(found["dev"]) - count) <= (not str(size).isdigit()) and len(found["test"]) == 5
    assert sorted(found["train"] + found["dev"] + found["test"]) == sorted(corpus().ids)


def test_the_seed_decides_and_the_order_does_not(tmp_path):
    cuts = corpus(speakers=40)
    first = ids(split(cuts, tmp_path / "a", dev="10%"))
    assert first == ids(split(CutSet.from_cuts(list(cuts)[::-1]), tmp_path / "b", dev="10%"))
    assert first["dev"] == ids(split(cuts, tmp_path / "c", dev="10%", test="10%"))["dev"]
    assert first != ids(split(cuts, tmp_path / "d", dev="10%", seed=1))


@pytest.mark.parametrize(
    ("speakers", "recordings", "size", "kept_apart"),
    [
        (40, 0, "5%", "speakers"),
        (4, 0, "25%", "speakers"),
        (4, 0, "5%", "recordings"),
        (1, 20, "5%", "recordings"),
        (0, 3, "5%", "recordings"),
        (21, 20, "5%", "recordings"),  # Every speaker is in several recordings, which ties them all.
        (20, 40, "10%", "speakers"),
    ],
)
def test_speakers_are_kept_apart_where_there_are_enough(tmp_path, speakers, recordings, size, kept_apart):
    result = split(corpus(200, speakers, recordings), tmp_path, dev=size)
    assert result.kept_apart == kept_apart and are_apart(result, lambda cut: cut.recording_id)
    assert kept_apart == "recordings" or are_apart(result, speaker)


def test_excerpts_of_one_recording_stay_together(tmp_path):
    cuts = [fastcopy(cut, custom={"excerpt_of": {"recording": i % 10, "start": i}}) for i, cut in enumerate(corpus())]
    assert are_apart(split(CutSet.from_cuts(cuts), tmp_path, dev="10%"), lambda cut: cut.excerpt_of["recording"])


def test_a_cut_that_names_nobody_is_not_held_out_among_speakers(tmp_path):
    result = split(corpus(120, speakers=20) + corpus(80, prefix="nobody"), tmp_path, dev="20%")
    assert result.kept_apart == "speakers" and all(map(speaker, result.parts["dev"]))


@pytest.mark.parametrize("recordings", [1, 2])
def test_too_few_recordings_are_refused_with_a_way_forward(tmp_path, recordings):
    cuts = corpus(recordings=recordings)
    with pytest.raises(DataError, match=r"too few separate recordings.*--by clips"):
        split(cuts, tmp_path / "out", dev="5%")
    assert not (tmp_path / "out").exists()
    assert len(ids(split(cuts, tmp_path / "out", dev=10, by="clips"))["dev"]) == 10


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_clips_leak_nothing_by_the_rule_of_training(tmp_path, seed):
    random = np.random.default_rng(seed)
    spans = zip(random.integers(600, size=150).tolist(), random.integers(1, 8, size=150).tolist(), strict=True)
    cuts = CutSet.from_cuts(clip(f"c{i}", "long", start, seconds) for i, (start, seconds) in enumerate(spans))
    parts = split(cuts, tmp_path, dev="30%", by="clips", seed=seed).parts
    held_out = HeldOut({"dev": parts["dev"]})
    assert len(parts["dev"]) > 30 and not any(map(held_out.twin_of, parts["train"]))


@pytest.mark.parametrize("form", ["audio", "extracted", "half extracted", "arrays alone"])
def test_copies_in_other_files_stay_together(tmp_path, form):
    cuts = [write_cut(tmp_path / f"{i}.wav", speech(0.4, 22050, i % 8), 22050) for i in range(16)]
    if form != "audio":
        count = 8 if form == "half extracted" else 16
        cuts[:count] = run(CutSet.from_cuts(cuts[:count]), tmp_path / "extracted")[0]
    if form == "arrays alone":
        cuts = [fastcopy(cut, recording=None) for cut in cuts]
    result = split(CutSet.from_cuts(cuts), tmp_path / "out", dev=8)
    assert len(result.parts["dev"]) == 8 and are_apart(result, lambda cut: int(cut.id) % 8)


def test_pairs_stay_together_and_one_voice_may_give_all_answers(tmp_path):
    answers = [clip(f"c{i}", f"answer{i // 2}", speaker="assistant") for i in range(200)]
    questions = [clip(f"c{i}", speaker=f"voice{i // 10}") for i in range(200)]
    result = split(folder_of(tmp_path / "in", source=questions, target=answers[::-1]), tmp_path / "out", dev=20)
    found = ids(result)
    assert result.kept_apart == "the questions' speakers"
    assert len(found["dev_source"]) == 20 and found["dev_source"] == found["dev_target"]


def test_parts_that_exist_are_kept_and_their_leaks_left_out(tmp_path):
    cuts, test = corpus(100), [clip("old", "c3", 15.0), clip("other")]
    data = folder_of(tmp_path / "in", train=cuts, test=test)
    result = split(data, tmp_path / "out", dev=10)
    assert {part: len(found) for part, found in ids(result).items()} == {"train": 89, "dev": 10, "test": 2}
    assert [each.id for each in result.rejected] == ["c3"] and "c3" in (tmp_path / "out/rejected.jsonl").read_text()
    with pytest.raises(ConfigError, match="has the part test already"):
        split(data, tmp_path / "again", test=10)
    with pytest.raises(ConfigError, match="no part for training"):
        split(folder_of(tmp_path / "held", test=cuts), tmp_path / "again", dev=10)


def test_several_training_parts_keep_their_names_and_their_ids_stay_apart(tmp_path):
    parts = {name: [clip(f"c{i}", f"{name}{i}") for i in range(20)] for name in ("en_train", "de_train")}
    found = ids(split(folder_of(tmp_path / "in", **parts), tmp_path / "out", dev=30))
    assert found.keys() == {"en_train", "de_train", "dev"} and len(set(found["dev"])) == 30


def test_the_result_passes_analyze_and_is_found_by_the_recipes(tmp_path):
    prepare(DEMO_CORPUS / "pairs.jsonl", tmp_path / "in")
    outcome = CliRunner().invoke(main, ["split", str(tmp_path / "in"), str(tmp_path / "out"), "--dev", "5%"])
    assert outcome.exit_code == 0 and "Kept recordings apart" in outcome.output, outcome.output
    train, dev = read_pair_splits(tmp_path / "out")
    assert [len(cuts) for cuts in (*train, *dev)] == [15, 15, 1, 1]
    assert "leaked_recording" not in [finding.check for finding in analyze(tmp_path / "out").findings]


def test_arrays_are_pointed_at_and_survive_cleaning_and_moving(cuts, tmp_path):
    extracted = {cut.id: load_field(cut, "a") for cut in run(cuts, tmp_path / "old/data")[0]}
    split(tmp_path / "old/data", tmp_path / "old/parts", dev=2)
    assert sorted(path.name for path in (tmp_path / "old/parts").iterdir()) == [
        "cuts_dev.jsonl.gz",
        "cuts_train.jsonl.gz",
    ]
    others = CutSet.from_cuts([write_cut(tmp_path / "other.wav", speech(0.5, 22050, 30), 22050)])
    run(others, tmp_path / "old/data", remove_unused=True)
    relocate(shutil.move(tmp_path / "old", tmp_path / "new"))
    run(others, tmp_path / "new/data", remove_unused=True)
    train, dev = read_splits(tmp_path / "new/parts", None)
    assert len(train) + len(dev) == 6 and analyze(tmp_path / "new/parts").ready
    assert all(np.array_equal(load_field(cut, "a"), extracted[cut.id]) for cut in [*train, *dev])
    more = extract({"train": train, "dev": dev}, {"b": Samples()}, tmp_path / "new/parts", progress=False)
    assert all(cut.has_custom("a") and cut.has_custom("b") for cut in more["dev"])


def test_only_the_same_split_is_written_over_unasked(tmp_path):
    data = folder_of(tmp_path / "in", train=corpus(20))
    first = ids(split(data, tmp_path / "out", dev=2))
    assert ids(split(data, tmp_path / "out", dev=2)) == first
    with pytest.raises(ConfigError, match="--overwrite"):
        split(data, tmp_path / "out", dev=3)
    assert len(ids(split(data, tmp_path / "out", dev=3, overwrite=True))["dev"]) == 3
    with pytest.raises(ConfigError, match=r"holds cuts_dev\.jsonl\.gz"):
        split(data, tmp_path / "out", test=3, overwrite=True)
    with pytest.raises(ConfigError, match="another folder"):
        split(data, data, dev=2, overwrite=True)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ([], 2, "Say what to hold out"),
        (["--dev", "100%"], 2, "below 100%"),
        (["--dev", "2.5"], 2, "or a count"),
        (["--dev", "0"], 2, "or a count"),
        (["--dev", "2h"], 1, "none would be left"),
        (["--dev", "60%", "--test", "40%"], 1, "none would be left"),
        (["--dev", "2", "--by", "speakers"], 1, "name no speaker"),
    ],
)
def test_refusals(tmp_path, options, status, message):
    data = folder_of(tmp_path / "in", train=corpus(20))
    outcome = CliRunner().invoke(main, ["split", str(data), str(tmp_path / "out"), *options])
    assert outcome.exit_code == status and message in outcome.output


def test_a_damaged_manifest_is_named(tmp_path):
    corpus(5).to_file(path := tmp_path / "cuts.jsonl")
    path.write_text(path.read_text() + '{"id": "half')
    with pytest.raises(DataError, match="cut 6 is damaged"):
        split(path, tmp_path / "out", dev=1)
