"""Whatever ``analyze`` calls an error, the datasets and exports do not use. Every error of the catalogue is planted."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from lhotse import AudioSource, CutSet
from lhotse.utils import fastcopy

from lhotse_ext import (
    CharacterVocabulary,
    ConfigError,
    DataError,
    LfrAsrDataset,
    OrpheusDataset,
    SpeechChatDataset,
    SpeechToSpeechDataset,
    allow_commands,
    analyze,
    export_orpheus,
    export_speech_to_speech,
    extract,
    import_speech_to_speech,
)
from lhotse_ext.faults import leaks
from lhotse_ext.faults.catalogue import Check
from lhotse_ext.faults.leaks import HeldOut
from lhotse_samplers import CutPairsSampler
from tests.analysis import kit
from tests.analysis.spoken_kit import write_parts
from tests.analysis.test_cut_faults import array, info, times, value
from tests.spoken import chat_cut, chat_tokenizer, tokenizer, turns
from tests.support import speech, write_cut

SOUND = ["c0", "c1", "c3", "c4", "c5"]


def replaced(**values):
    return lambda draft: draft.update(values)


def lose_shard(cut):
    Path(cut.snac.array.storage_path).unlink()
    return cut


def damage_shard(cut):
    os.truncate(cut.snac.array.storage_path, 100)
    return cut


def in_other_storage(cut):
    cut.snac.array.storage_type, cut.snac.array.storage_path = "numpy_files", str(Path(__file__).parent)
    cut.snac.array.storage_key = "test_faults.py"
    return cut


def narrow_and_imported(draft):
    info("whisper", model=None, weights=None)(draft)
    array("whisper", lambda x: x[:, :256])(draft)


#: Planted in the pair c2 before it is stored. Those of its embeddings concern only the consumers of pairs.
OF_EMBEDDINGS = {
    "nan": value("whisper", np.nan),
    "infinity": value("whisper", np.inf),
    "huge_values": array("whisper", lambda x: x.astype(np.float32) * 1e6),
    "wrong_width": array("whisper", lambda x: x[:, :256]),
}
OF_ANSWERS = {
    "missing_field": lambda draft: draft["arrays"].pop("snac"),
    "malformed_field": array("snac", lambda x: x.astype(np.float32)),
    "newer_format": info("snac", format=99),
    "frames_against_duration": array("snac", lambda x: x[:-3]),
    "out_of_range": value("snac", 4096),
    "stored_offsets": array("snac", lambda x: kit.orpheus_ids(x).numpy().reshape(-1, 7)),
    "constant_codes": array("snac", np.zeros_like),
    "undecoded_text": replaced(text="Gr\udcfc\udcdfe", words=None),
    "stale_words": replaced(text="Air scatters red light most."),
    "bad_word_times": times(lambda start: start - 10),
    "words_past_end": times(lambda start: start + 0.9),
    "wrong_frame_rate": times(lambda start: 10 + (start - 10) * 6.4),
}
#: Planted in the stored answer.
OF_CUTS = {
    "missing_shard": lose_shard,
    "damaged_shard": damage_shard,
    "unreadable_field": in_other_storage,
    "stale_field": lambda cut: cut.perturb_volume(2, affix_id=False),
    "text_beyond_cut": lambda cut: cut.truncate(duration=1, preserve_id=True),
}
OF_SAMPLES = {
    "unreadable_recording": lambda x: np.append(x, np.nan),
    "integer_scale": lambda x: x * 32768,
    "cancelling_channels": lambda x: np.stack([x, -x]),
}
#: Only a ``.pt`` list can have these, and it reaches the datasets through ``import``.
OF_ITEMS = {
    "empty_field": lambda item: {"snac_tokens": []},
    "partial_frame": lambda item: {"snac_tokens": item["snac_tokens"][:-1]},
    "wrong_slot": lambda item: {"snac_tokens": item["snac_tokens"].roll(1)},
    "missing_keys": lambda item: {"word_alignments": [{"word": "Air"}]},
    "text_in_audio_range": lambda item: {"text_tokens": [1, 2, 3, 130000]},
}
OF_THE_RUN = {
    "mixed_models": [info("snac", weights="other"), info("whisper", layer=2), info("whisper", window="thin")],
    "differing_width": [narrow_and_imported],
}
#: Each of these has a test below that bears its name.
ON_THEIR_OWN = {
    *("changed_recording", "stale_tokens", "mixed_offsets", "leaked_recording", "untrained_weights"),
    *("no_fields", "split_lacks_field", "answers_without_codes", "bad_conversation"),
    *("empty_dataset", "damaged_file", "duplicate_id", "unmatched_id", "too_long"),
}


def test_every_error_of_the_catalogue_is_planted_here():
    planted = {*OF_EMBEDDINGS, *OF_ANSWERS, *OF_CUTS, *OF_SAMPLES, *OF_ITEMS, *OF_THE_RUN, *ON_THEIR_OWN}
    assert planted == {check.key for check in Check if check.severity == "error"}
    tests = " ".join(name for name in globals() if name.startswith("test_"))
    assert [key for key in ON_THEIR_OWN if key not in tests] == []


def pairs_with(plant, folder):
    drafts = kit.drafts()
    plant(drafts[2])
    sides = []
    for name in ("whisper", "snac"):
        own = [each | {"arrays": {k: v for k, v in each["arrays"].items() if k == name}} for each in drafts]
        plain = {"text": "Why?", "words": None, "text_tokens": None} if name == "whisper" else {}
        sides.append(kit.store([each | plain for each in own], folder / name))
    return sides


def errors_of(*data, **options):
    return {each.check: each.ids for each in analyze(*data, progress=False, **options).errors}


def orpheus():
    return OrpheusDataset(tokenizer(), layout="after_tokenizer")


def test_what_is_too_long_depends_on_the_model_so_each_has_its_own_limit(tmp_path):
    _, answers = pairs_with(lambda draft: None, tmp_path)
    assert errors_of(answers, thresholds={"too_long": 2.6}) == {"too_long": ["c5"]}
    longest = orpheus()[answers]["input_ids"].shape[1]
    dataset = OrpheusDataset(tokenizer(), layout="after_tokenizer", max_length=longest - 1)
    assert dataset[answers].cut_ids == ["c0", "c1", "c2", "c3", "c4"]


def used_of_pairs(questions, answers, folder):
    """The ids that the dataset uses, once the export has agreed."""
    ids = SpeechToSpeechDataset()[questions, answers].cut_ids
    export_speech_to_speech(questions, answers, folder / "pairs.pt")
    assert [item["id"] for item in torch.load(folder / "pairs.pt")] == ids
    return ids


def used_of_answers(answers, folder):
    ids = orpheus()[answers].cut_ids
    assert set(export_orpheus(answers, orpheus(), folder / "hub").left_out) == set(answers.ids) - set(ids)
    return ids


@pytest.mark.parametrize("check", [*OF_EMBEDDINGS, *OF_ANSWERS, *OF_CUTS])
def test_a_cut_with_an_error_is_left_out(tmp_path, check):
    questions, answers = pairs_with((OF_EMBEDDINGS | OF_ANSWERS).get(check, replaced()), tmp_path)
    if check in OF_CUTS:
        answers = CutSet.from_cuts(OF_CUTS[check](cut) if cut.id == "c2" else cut for cut in answers)
    assert errors_of(questions, answers) == {check: ["c2"]}
    assert used_of_pairs(questions, answers, tmp_path) == SOUND
    assert ("c2" in used_of_answers(answers, tmp_path)) == (check in OF_EMBEDDINGS)


@pytest.mark.parametrize("check", OF_SAMPLES)
def test_a_recording_with_an_error_is_left_out(tmp_path, check):
    clips = {"good": speech(2, 16000), "bad": OF_SAMPLES[check](speech(2, 16000, 5))}
    cuts = [write_cut(tmp_path / f"{name}.wav", each, 16000, subtype="FLOAT") for name, each in clips.items()]
    assert errors_of(CutSet.from_cuts(cuts), audio=True) == {check: ["bad"]}
    assert LfrAsrDataset(CharacterVocabulary(["text"]))[cuts].cut_ids == ["good"]


@pytest.mark.parametrize("check", OF_ITEMS)
def test_an_item_with_an_error_does_not_get_through_an_import(tmp_path, check):
    items = [item | {"id": f"c{index}"} for index, item in enumerate(kit.pt_items())]
    items[2] |= OF_ITEMS[check](items[2])
    torch.save(items, tmp_path / "list.pt")
    assert errors_of(tmp_path / "list.pt") == {check: ["c2"]}
    imported = import_speech_to_speech(tmp_path / "list.pt", tmp_path / "cuts")
    assert used_of_pairs(*map(CutSet.from_file, imported.files), tmp_path) == SOUND


def test_mixed_offsets_are_mended_by_an_import(tmp_path):
    items = kit.pt_items()
    items[2]["snac_tokens"] = (items[2]["snac_tokens"] - 128266) % 4096
    torch.save(items, tmp_path / "list.pt")
    assert errors_of(tmp_path / "list.pt") == {"mixed_offsets": ["2"]}
    import_speech_to_speech(tmp_path / "list.pt", tmp_path / "cuts")
    assert errors_of(tmp_path / "cuts") == {}


@pytest.mark.parametrize(("check", "plant"), [(key, each) for key, plants in OF_THE_RUN.items() for each in plants])
def test_a_field_of_two_models_refuses_the_run(tmp_path, check, plant):
    questions, answers = pairs_with(plant, tmp_path)
    assert errors_of(questions, answers) == {check: ["c2"]}
    with pytest.raises(ConfigError, match="different weights or settings"):
        SpeechToSpeechDataset().problems((questions, answers))
    with pytest.raises(ConfigError, match="different weights or settings"):
        export_speech_to_speech(questions, answers, tmp_path / "pairs.pt")
    ranks = [SpeechToSpeechDataset(), SpeechToSpeechDataset()]
    for dataset, index in zip(ranks, (0, 2), strict=True):
        assert not dataset.problems(([questions[index]], [answers[index]]))
    with pytest.raises(ConfigError, match="from cut 'c0' to cut 'c2'"):
        ranks[0].models.merge(pickle.loads(pickle.dumps(ranks[1].models)))


@pytest.mark.parametrize(
    "plant",
    [info("snac", precision="bfloat16"), info("whisper", dtype="float32"), info("snac", model="/moved/s")],
    ids=["precision", "dtype", "name"],
)
def test_another_precision_or_name_is_the_same_model(tmp_path, plant):
    questions, answers = pairs_with(plant, tmp_path)
    assert errors_of(questions, answers) == {} and len(used_of_pairs(questions, answers, tmp_path)) == 6


def test_untrained_weights_pass_for_dry_runs(tmp_path):
    questions, answers = pairs_with(info("snac", untrained=True), tmp_path)
    assert errors_of(questions, answers) == {"untrained_weights": ["c2"]}
    assert len(used_of_pairs(questions, answers, tmp_path)) == 6


def test_a_padded_answer_is_an_error_and_a_padded_question_is_none(tmp_path):
    questions, answers = (
        CutSet.from_cuts(cut.pad(duration=4, preserve_id=True) if cut.id == padded else cut for cut in side)
        for side, padded in zip(pairs_with(replaced(), tmp_path), ("c1", "c2"), strict=True)
    )
    assert errors_of(questions, answers) == {"stale_field": ["c2"]}
    assert SpeechToSpeechDataset()[questions, answers].cut_ids == SOUND


def test_stale_tokens(tmp_path):
    questions, answers = pairs_with(replaced(), tmp_path)
    answers[2].tokenized_text = "What was written before."
    assert errors_of(questions, answers) == {"stale_tokens": ["c2"]}
    assert used_of_pairs(questions, answers, tmp_path) == SOUND


def test_a_changed_recording(tmp_path, snac):
    cuts = [write_cut(tmp_path / f"c{n}.wav", speech(1, 24000, n), 24000) for n in range(2)]
    answers = extract(CutSet.from_cuts(cuts), {"snac": snac}, tmp_path / "out", progress=False).to_eager()
    (tmp_path / "c0.wav").touch()
    soundfile.write(tmp_path / "c1.wav", speech(1, 24000, 9), 24000)
    assert errors_of(answers, allow_untrained=True) == {"changed_recording": ["c1"]}
    assert used_of_answers(answers, tmp_path) == ["c0"] and list(orpheus().problems(answers)) == ["c1"]


def test_a_touched_recording_is_read_once_until_it_changes_again(tmp_path, snac, monkeypatch):
    cut = write_cut(tmp_path / "a.wav", speech(1, 24000), 24000)
    answers = extract(CutSet.from_cuts([cut]), {"snac": snac}, tmp_path / "out", progress=False).to_eager()
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "cache")
    (tmp_path / "a.wav").touch()
    assert not orpheus().problems(answers)
    with monkeypatch.context() as patch:
        patch.delattr("lhotse_ext.store.freshness.read_cut")
        assert orpheus()[answers].cut_ids == ["a"]
    soundfile.write(tmp_path / "a.wav", speech(1, 24000, 9), 24000)
    assert list(orpheus().problems(answers)) == list(orpheus().problems(answers)) == ["a"]


def test_no_fields_a_split_lacks_field_and_answers_without_codes(tmp_path):
    questions, answers = pairs_with(replaced(), tmp_path)
    bare = kit.store([each | {"arrays": {}} for each in kit.drafts()], tmp_path / "bare")
    assert list(errors_of(bare)) == ["no_fields"]
    assert list(errors_of(write_parts(tmp_path, train_a=answers, train_b=questions))) == ["split_lacks_field"]
    assert list(errors_of(questions, questions)) == ["answers_without_codes"]
    for cuts in (bare, questions):
        assert not orpheus()[cuts] and not SpeechToSpeechDataset()[questions, cuts]
        with pytest.raises(DataError, match="Nothing is usable"):
            export_orpheus(cuts, orpheus(), tmp_path / "hub")


def test_an_empty_dataset_a_damaged_file_a_duplicate_id_and_an_unmatched_id(tmp_path):
    questions, answers = pairs_with(replaced(), tmp_path)
    answers.to_file(path := tmp_path / "answers.jsonl")
    path.write_bytes(path.read_bytes()[:-50])
    twice = [CutSet([*side, side[0]]) for side in (questions, answers)]
    for check, sides in {
        "empty_dataset": (CutSet(), CutSet()),
        "damaged_file": (questions, CutSet.from_file(path)),
        "duplicate_id": twice,
        "unmatched_id": (questions, answers.subset(first=5)),
    }.items():
        assert check in errors_of(*sides)
        with pytest.raises(ValueError):
            export_speech_to_speech(*sides, tmp_path / "pairs.pt")
        if check != "empty_dataset":
            with pytest.raises(ValueError):
                list(CutPairsSampler(*sides, max_cuts=2))


def test_a_leaked_recording(tmp_path):
    questions, answers = pairs_with(replaced(), tmp_path)
    dev = CutSet.from_cuts([answers[2].with_id("held")])
    write_parts(tmp_path, train=answers, dev=dev)
    assert [(each.part, each.ids) for each in analyze(tmp_path).errors] == [("dev", ["held"]), ("train", ["c2"])]
    problems = SpeechToSpeechDataset().problems((questions, answers), HeldOut({"dev": dev}))
    assert list(problems) == ["c2"] and "the same recording as held in dev" in problems["c2"]
    assert list(export_orpheus({"train": answers, "dev": dev}, orpheus(), tmp_path / "hub").left_out) == ["c2"]


def test_what_is_and_is_not_the_same_recording(tmp_path):
    samples = (speech(20, 16000) * 32767).astype(np.int16)
    long = write_cut(tmp_path / "long.wav", samples, 16000)
    call = write_cut(tmp_path / "call.wav", np.stack([samples[:16000], samples[16000:32000]]), 16000)
    noise, silence = (write_cut(tmp_path / f"{name}.wav", np.zeros(8000), 16000) for name in ("noise", "silence"))
    held = long.truncate(offset=5, duration=4, preserve_id=True)
    noise.supervisions = []
    held_out = HeldOut({"dev": [held.mix(noise), call.with_channels(0), silence]})

    def copy(name, start, change=0):
        part = samples[start * 16000 :][:64000].copy()
        part[-1] += change
        return write_cut(tmp_path / name, part, 16000)

    same = {
        "the span": held.with_id("other"),
        "most of it": long.truncate(offset=6, duration=4),
        "all of the file": long,
        "faster": held.perturb_speed(1.1),
        "padded": held.pad(duration=9),
        "in another file": copy("same.flac", 5),
        "in memory": copy("memory.wav", 5).move_to_memory(),
        "both channels": call,
    }
    other = {
        "a neighbour": long.truncate(offset=8.8, duration=4),
        "as long": copy("other.wav", 11),
        "another end": copy("end.wav", 5, change=1),
        "the same noise": copy("noisy.wav", 12).mix(noise),
        "the other channel": call.with_channels(1),
        "silence": write_cut(tmp_path / "quiet.wav", np.zeros(8000), 16000),
    }
    assert [name for name, cut in (same | other).items() if held_out.twin_of(cut)] == list(same)


def test_a_leak_check_reads_only_openings_of_cuts_of_one_length_and_runs_no_command(tmp_path, monkeypatch):
    read, read_blocks = [], leaks.read_blocks
    monkeypatch.setattr(leaks, "read_blocks", lambda cut: read.append((cut.id, cut.duration)) or read_blocks(cut))
    held, equal, longer = (
        write_cut(tmp_path / f"c{n}.wav", speech(seconds, 8000, 3 * n), 8000) for n, seconds in enumerate((2, 2, 3))
    )
    piped = fastcopy(equal.recording, sources=[AudioSource("command", [0], f"cat {tmp_path}/c0.wav")])
    held_out = HeldOut({"dev": [held]})
    assert not any(map(held_out.twin_of, [longer, equal, fastcopy(equal, recording=piped)]))
    assert sorted(read) == [("c0", 0.25), ("c1", 0.25)]


def test_extracted_copies_are_found_by_their_recorded_digests_alone(tmp_path, snac, monkeypatch):
    train, other, dev = (
        write_cut(tmp_path / f"c{n}.wav", speech(1, 24000, start), 24000) for n, start in enumerate((0, 5, 0))
    )
    first, second = (
        list(extract(CutSet.from_cuts(cuts), {"snac": snac}, tmp_path / name, progress=False))
        for name, cuts in {"a": [train, other], "b": [dev]}.items()
    )
    monkeypatch.delattr(leaks, "read_blocks")
    assert list(map(HeldOut({"dev": second}).twin_of, first)) == [("dev", "c2"), None]


def test_a_commands_output_is_compared_only_when_the_audio_is_asked_for(tmp_path, snac):
    cut = write_cut(tmp_path / "a b.wav", speech(1, 24000), 24000)
    cut.recording.sources = [AudioSource("command", [0], f"cat '{tmp_path}/a b.wav'")]
    with allow_commands():
        extract(CutSet.from_cuts([cut]), {"snac": snac}, tmp_path / "out", progress=False)
        soundfile.write(tmp_path / "a b.wav", speech(1, 24000, 9), 24000)
        assert errors_of(tmp_path / "out", allow_untrained=True, audio=True) == {"changed_recording": [cut.id]}
    assert errors_of(tmp_path / "out", allow_untrained=True) == {}


def test_bad_conversation(tmp_path):
    pytest.importorskip("transformers")
    conversations = {"sound": turns("Who?", "Ann"), "unanswered": turns("Who?"), "garbled": "Who?"}
    cuts = CutSet([chat_cut(tmp_path, name, 9 + len(name), each) for name, each in conversations.items()])
    found = {each.check: each.ids for each in analyze(cuts).findings}
    assert found["bad_conversation"] == list(SpeechChatDataset(chat_tokenizer()).problems(cuts))
    assert found["bad_conversation"] == ["unanswered", "garbled"]
