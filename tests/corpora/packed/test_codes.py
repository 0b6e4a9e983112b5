"""Answers that come as SNAC codes, without audio."""

import numpy as np
import pytest
from click.testing import CliRunner
from lhotse import CutSet

from lhotse_ext import SpeechToSpeechDataset, analyze, prepare
from lhotse_ext.cli import main
from lhotse_ext.corpora import read_corpus
from lhotse_ext.store.provenance import Provenance
from lhotse_samplers import CutPairsSampler
from tests.corpora.packed.kit import (
    audio,
    files_under,
    reasons,
    snac_text,
    stored,
    texts,
    write_parquet,
    write_voice_assistant,
)

FRAME = "# 1 2 3 4 5 6 7"


def test_the_codes_become_the_field_of_an_answer_without_audio(tmp_path):
    codes = write_voice_assistant(tmp_path / "in")
    prepare(tmp_path / "in", tmp_path / "out")
    assert texts(stored(tmp_path / "out", "source"))["q1"] == "What is number 1?"
    for cut in stored(tmp_path / "out", "target"):
        assert not cut.has_recording and cut.duration == pytest.approx(len(codes[cut.id]) * 2048 / 24000)
        assert np.array_equal(cut.load_snac(), codes[cut.id]) and cut.load_snac().dtype == np.int16
        assert Provenance.of(cut, "snac").slots == 7 and "answer_snac" not in cut.custom
    files = files_under(tmp_path / "out")
    prepare(tmp_path / "in", tmp_path / "out")
    assert files_under(tmp_path / "out") == files and len(files) == 2


def test_they_go_through_extract_and_analyze_into_a_batch(tmp_path, whisper_checkpoint, snac_checkpoint):
    from tests.spoken import tokenizer

    codes, out = write_voice_assistant(tmp_path / "in"), tmp_path / "out"
    command = ["extract", tmp_path / "in", out, "--whisper", whisper_checkpoint, "--snac", snac_checkpoint()]
    result = CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert files_under(out / "audio")
    report = analyze(out, allow_untrained=True)  # The questions have codes of their own, from our test model.
    assert report.ready, str(report)

    questions, answers = CutSet(stored(out, "source")), CutSet(stored(out, "target"))
    dataset = SpeechToSpeechDataset(tokenizer(), layout="after_tokenizer")
    (sampled,) = CutPairsSampler(questions, answers, max_cuts=4)
    batch = dataset[sampled]
    assert len(batch["input_ids"]) == len(batch["whisper_features"]) == 4
    for row, answer in zip(batch["input_ids"], sampled[1], strict=True):
        assert np.array_equal(dataset.separate(row)[1], codes[answer.id])


def test_bad_codes_reject_their_pair(tmp_path):
    cells = {
        "": FRAME + "\n" + FRAME + " #",
        "6 codes after": FRAME + " # 1 2 3 4 5 6 # 1 2 3 4 5 6 7 8",
        "holds 4096": FRAME + " # 4096 2 3 4 5 6 7",
        "only '#' and raw codes": FRAME + " # -1 2 3 4 5 6 7",
        "128266": FRAME + " # 128266 2 3 4 5 6 7",
        "no codes": None,
    }
    records = [
        {"question": "Why?", "question_audio": audio(n), "answer": "So.", "answer_snac": cell}
        for n, cell in enumerate(cells.values())
    ]
    corpus = read_corpus(write_parquet(tmp_path / "a.parquet", records))
    assert list(texts(corpus.parts["source"])) == list(texts(corpus.parts["target"])) == ["clip0"]
    for cause, reason in zip(list(cells)[1:], reasons(corpus).values(), strict=True):
        assert cause in reason and "'answer_snac'" in reason


def test_codes_alone_are_a_corpus_and_never_displace_audio(tmp_path, caplog):
    row = {"text": "Words.", "snac": snac_text(np.arange(14).reshape(2, 7))}
    (cut,) = read_corpus(write_parquet(tmp_path / "a.parquet", [row])).parts[""]
    assert cut.load_snac().tolist() == np.arange(14).reshape(2, 7).tolist()
    (cut,) = read_corpus(write_parquet(tmp_path / "b.parquet", [row | {"audio": audio(1)}])).parts[""]
    assert cut.has_recording and "snac" not in cut.custom and "passing over the audio in 'snac'" in caplog.text
