"""With the real wav2vec2 and whisper-tiny, on demo sentences joined with pauses of known length."""

import json
import tracemalloc
from functools import cache

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, SupervisionSegment
from lhotse.supervision import AlignmentItem
from transformers import WhisperForConditionalGeneration

from lhotse_ext import ConfigError, DataError, align, analyze
from lhotse_ext.alignment import cuts as aligning
from lhotse_ext.audio.samples import resample
from lhotse_ext.models.whisper.checkpoint import load_decoder
from tests.spoken import run
from tests.support import DEMO_CORPUS, write_cut

CTC, WHISPER, RATE = aligning.DEFAULT_MODEL, "openai/whisper-tiny", 16000
ANSWERS = {row["id"]: row for row in map(json.loads, (DEMO_CORPUS / "pairs.jsonl").read_text().splitlines())}
SPIDER = ANSWERS["spider"]["answer"]  # "Eight, which is two more than an insect."

_aligner = cache(aligning.load_aligner)


@pytest.fixture(autouse=True)
def load_once(monkeypatch):
    monkeypatch.setattr(aligning, "load_aligner", lambda model, device: _aligner(model))


def joined(names, pauses):
    """The answers, each after its pause in seconds; and when each one starts and ends."""
    pieces = []
    for name, pause in zip(names, pauses, strict=True):
        samples = resample(*soundfile.read(DEMO_CORPUS / ANSWERS[name]["answer_audio"], dtype="float32"), RATE)
        loud = np.flatnonzero(abs(samples) > abs(samples).max() / 50)
        pieces += [np.zeros(round(pause * RATE), np.float32), samples[loud[0] : loud[-1]]]
    return np.concatenate([*pieces, pieces[0]]), np.cumsum(list(map(len, pieces))).reshape(-1, 2) / RATE


def times(words):
    return np.array([(word.start, word.end) for word in words])


def sentence_times(words, names):
    ends = np.cumsum([len(ANSWERS[name]["answer"].split()) for name in names])
    return np.column_stack([times(words)[[0, *ends[:-1]], 0], times(words)[ends - 1, 1]])


def spider_cut(tmp_path, cut_id="spider", text=SPIDER):
    cut = write_cut(tmp_path / f"{cut_id}.wav", joined(["spider"], [0.3])[0], RATE)
    cut.supervisions[0].text = text
    return cut


@pytest.mark.parametrize("model", [CTC, WHISPER])
def test_analyze_finds_a_sentence_that_is_missing_or_added(tmp_path, model):
    first, second = (ANSWERS[name]["answer"] for name in ("spider", "ocean"))
    texts = {
        "missing": first,
        "added": f"{first} Nobody has ever said these words. {second}",
        "whole": f"{first} {second}",
    }
    samples, truth = joined(["spider", "ocean"], [0.2, 0.3])
    cuts = CutSet.from_cuts(write_cut(tmp_path / f"{name}.wav", samples, RATE) for name in texts)
    for cut in cuts:
        cut.supervisions[0].text = texts[cut.id]
    aligned = align(cuts, tmp_path / "cuts.jsonl", model).cuts.to_eager()
    found = {each.check: each.ids for each in analyze(aligned).findings}
    assert (found["missing_words"], found["added_words"]) == (["missing"], ["added"])
    missing = aligned["missing"].supervisions[0]
    assert all(truth[1, 0] - 0.2 < item.start < truth[1, 1] for item in missing.alignment["unexplained"])

    missing.text = texts["whole"]
    mended = align(aligned, tmp_path / "mended.jsonl", model).cuts
    assert all(cut.supervisions[0].alignment.keys() == {"word"} for cut in mended)


def test_both_kinds_of_model_leave_the_pauses_out_and_agree():
    names = ["spider", "ocean"]
    samples, truth = joined(names, [0.4, 0.7])
    text = " ".join(ANSWERS[name]["answer"] for name in names)
    by_ctc, by_whisper = (_aligner(model).align(samples, RATE, text) for model in (CTC, WHISPER))
    for words in (by_ctc, by_whisper):
        assert [word.symbol for word in words] == text.split()
        np.testing.assert_allclose(sentence_times(words, names), truth, atol=0.1)
    assert np.mean(abs(times(by_ctc) - times(by_whisper)) <= 0.1) >= 0.8


@pytest.mark.parametrize("model", [CTC, WHISPER])
def test_digits_accents_and_punctuation_keep_their_words_and_times(model):
    samples, _ = joined(["spider"], [0.3])
    plain = _aligner(model).align(samples, RATE, SPIDER, "en")
    words = _aligner(model).align(samples, RATE, "8 — “which” is 2 môre than an insect...", "English")
    assert [word.symbol for word in words] == ["8 —", "“which”", "is", "2", "môre", "than", "an", "insect..."]
    np.testing.assert_allclose(times(words), times(plain), atol=0.11)


def test_a_script_without_spaces_needs_whisper():
    samples, text = joined(["spider"], [0.3])[0], "八条，比昆虫多两条。"  # noqa: RUF001
    words = _aligner(WHISPER).align(samples, RATE, text, "zh")
    assert len(words) == 8 and "".join(word.symbol for word in words) == text
    assert (np.diff(times(words).ravel()) >= -1e-9).all()
    with pytest.raises(DataError, match="Align with a Whisper model"):
        _aligner(CTC).align(samples, RATE, text)


def test_whisper_goes_past_30_seconds_444_characters_and_a_long_silence():
    names = list(ANSWERS)[:8]
    samples, truth = joined(names, [0.5, 0.5, 35, 0.5, 0.5, 0.5, 0.5, 0.5])
    text = " ".join(ANSWERS[name]["answer"] for name in names)
    assert len(text) > 444 and len(samples) > 65 * RATE
    words = _aligner(WHISPER).align(samples, RATE, text, "en")
    assert np.mean(abs(sentence_times(words, names) - truth) <= 0.1) >= 0.85


def test_ctc_stretches_join_without_a_shift(monkeypatch):
    samples, _ = joined(["spider"], [0.3])
    whole = _aligner(CTC).align(samples, RATE, SPIDER)
    monkeypatch.setattr("lhotse_ext.models.ctc._STRETCH_SECONDS", 2)
    monkeypatch.setattr("lhotse_ext.models.ctc._CONTEXT_SECONDS", 1)
    np.testing.assert_allclose(times(_aligner(CTC).align(samples, RATE, SPIDER)), times(whole), atol=0.041)


def test_the_decoder_matches_transformers(whisper_checkpoint):
    audio, tokens = torch.randn(1, 20, 32), torch.tensor([[1, 5, 2, 7]])
    reference = WhisperForConditionalGeneration.from_pretrained(whisper_checkpoint)
    expected = reference(encoder_outputs=(audio,), decoder_input_ids=tokens).logits
    torch.testing.assert_close(load_decoder(str(whisper_checkpoint))(tokens, audio), expected, atol=1e-4, rtol=1e-4)


def test_the_command_keeps_every_cut_and_stores_times_as_lhotse_reads_them(tmp_path, caplog):
    samples, truth = joined(["ocean", "spider"], [0.3, 0.6])
    inner = write_cut(tmp_path / "long.wav", samples, RATE).truncate(offset=1.0).with_id("inner")
    phones = {"phone": [AlignmentItem("EY", 0, 0.1)]}
    start = round(truth[1, 0] - 1.2, 2)
    inner.supervisions = [SupervisionSegment("s", "long", start, inner.duration - start, text=SPIDER, alignment=phones)]
    done = spider_cut(tmp_path, "done")
    done.supervisions[0].alignment = {"word": [AlignmentItem("mine", 0.5, 0.25, 0.9)]}
    done.supervisions[0].text = "Mine."
    missing, silent = spider_cut(tmp_path, "missing"), spider_cut(tmp_path, "silent")
    (tmp_path / "missing.wav").unlink()
    soundfile.write(tmp_path / "silent.wav", np.zeros(silent.num_samples), RATE)
    failing = [missing, silent, spider_cut(tmp_path, "empty", ""), spider_cut(tmp_path, "wordy", SPIDER * 6)]
    manifest = tmp_path / "cuts.jsonl.gz"
    CutSet.from_cuts([inner, done, *failing]).to_file(manifest)

    assert "1 supervisions aligned, 1 had words already.\n4 cut(s)" in run("align", manifest, manifest)
    assert all(f"{cut.id!r} is not aligned" in caplog.text for cut in failing)
    found, *others = CutSet.from_file(manifest)
    assert [cut.to_dict() for cut in others] == [cut.to_dict() for cut in (done, *failing)]
    assert found.supervisions[0].alignment["phone"] == phones["phone"]
    clips = list(found.trim_to_alignments("word"))
    np.testing.assert_allclose([clips[0].start, clips[-1].end], truth[1], atol=0.1)
    assert not list(tmp_path.glob(".*"))


def test_an_interrupted_run_goes_on_and_overwrite_replaces(tmp_path, monkeypatch):
    cut, output = spider_cut(tmp_path), tmp_path / "out.jsonl"
    cut.supervisions[0].alignment = {"word": [AlignmentItem("mine", 0.5, 0.25)]}

    def interrupted():
        yield cut
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        align(interrupted(), output, overwrite=True)
    assert not output.exists()
    monkeypatch.setattr(_aligner(CTC), "align", None)  # The model must not run again.
    (padded,) = align([cut.pad(5.0, direction="left")], output, overwrite=True).cuts
    assert [word.symbol for word in padded.supervisions[0].alignment["word"]] == SPIDER.split()


def test_wrong_calls(tmp_path):
    manifest, output = tmp_path / "cuts.jsonl", tmp_path / "out.jsonl"
    CutSet.from_cuts([spider_cut(tmp_path, text="?")]).to_file(manifest)
    assert "Cut 'spider': The transcript '?' has no words" in run("align", manifest, output, status=1)
    assert "no such path" in run("align", manifest, output, "--model", "base", status=2)
    assert ".jsonl.gz" in run("align", manifest, tmp_path / "out.txt", status=2)
    assert not output.exists()


def words_in(path):
    return [
        [word.symbol for word in (cut.supervisions[0].alignment or {}).get("word", [])]
        for cut in CutSet.from_file(path)
    ]


def correct(path, *texts):
    cuts = list(CutSet.from_file(path))
    for cut, text in zip(cuts, texts, strict=True):
        cut.supervisions[0].text = text
    CutSet.from_cuts(cuts).to_file(path)


def test_a_corrected_text_is_aligned_again(tmp_path):
    manifest = tmp_path / "cuts.jsonl"
    wrong = [SPIDER, SPIDER.replace("two", "ten"), SPIDER.replace(".", "?"), SPIDER]
    align([spider_cut(tmp_path, f"c{number}", text) for number, text in enumerate(wrong)], manifest)
    correct(manifest, SPIDER, SPIDER, SPIDER, SPIDER * 6)
    assert "2 supervisions aligned, 1 had words already" in run("align", manifest, manifest)
    assert words_in(manifest) == [SPIDER.split()] * 3 + [[]]


def test_only_an_earlier_output_is_replaced_unasked(tmp_path):
    manifest, output = tmp_path / "cuts.jsonl", tmp_path / "out.jsonl"
    CutSet.from_cuts([spider_cut(tmp_path, text=SPIDER.replace("two", "ten"))]).to_file(manifest)
    run("align", manifest, output)
    correct(manifest, SPIDER)
    run("align", manifest, output)
    assert words_in(output) == [SPIDER.split()]
    correct(output, "Corrected here.")
    other = f"{json.dumps(spider_cut(tmp_path, 'other').to_dict())}\n"
    for content in (output.read_text(), other, '{"audio": "a.wav"}\n'):
        output.write_text(content)
        assert "--overwrite" in run("align", manifest, output, status=2) and output.read_text() == content
    run("align", manifest, output, "--overwrite")


def test_a_model_for_another_language_is_refused_before_any_work(tmp_path, monkeypatch):
    cuts, output = [spider_cut(tmp_path, name) for name in ("en-GB", "English", "eng", "de")], tmp_path / "out.jsonl"
    for cut in cuts:
        cut.supervisions[0].language = cut.id
    CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(aligning, "read_cut", None)
        assert "'de', but the model is for English" in run("align", tmp_path / "cuts.jsonl", output, status=2)
        with pytest.raises(ConfigError, match=r"'Klingon'.*--language"):
            align(cuts, output, WHISPER, language="Klingon")
    assert align(cuts[-1:], output, language="en").aligned == 1


def test_a_resumed_run_does_not_hold_the_words_found_so_far(tmp_path):
    journal, words = (
        aligning._Journal(tmp_path / "journal", CTC),
        {"word": [AlignmentItem("word", 0.5, 0.25, 0.9)] * 20},
    )
    for number in range(2000):
        journal.add(f"{number:024x}", words)
    with (tmp_path / "journal").open("ab") as file:
        file.write(b'["%024x", \0\0\n["%024x", [["half' % (2000, 2001))
    tracemalloc.start()
    journal = aligning._Journal(tmp_path / "journal", CTC)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 2000
    assert [journal.get(f"{number:024x}") for number in (0, 1999, 2000, 2001)] == [words, words, None, None]
