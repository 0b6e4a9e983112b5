"""Export, import and decode with Mimi's trained weights, against transformers' own decoder."""

import json

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet
from transformers import MimiModel

from lhotse_ext import OrpheusDataset, extract
from lhotse_ext.exchange import decoding
from tests.spoken import coded, pairs, run, tokenizer
from tests.support import write_cuts


def test_every_kind_of_source_decodes_with_no_word_about_the_codec(tmp_path, mimi, monkeypatch):
    (cut,) = extract(write_cuts(tmp_path / "audio", [0.5]), {"mimi": mimi}, tmp_path / "data", progress=False)
    with torch.no_grad():
        codes = torch.from_numpy(cut.load_mimi()).long().T[None]
        expected = MimiModel.from_pretrained("kyutai/mimi").decode(codes).audio_values[0, 0].numpy()
    tokenizer().save(str(tmp_path / "tokenizer.json"))
    options = ["--field", "mimi", "--layout", "after_tokenizer", "--tokenizer", tmp_path]
    run("export", "orpheus", tmp_path / "data", tmp_path / "orpheus", *options)
    CutSet.from_cuts([pairs(tmp_path)[0][0].with_id(cut.id)]).to_file(tmp_path / "questions.jsonl")
    answers = ["--target-cuts", tmp_path / "data"]
    run("export", "speech-to-speech", tmp_path / "questions.jsonl", tmp_path / "pairs.pt", *answers)
    assert "snac_tokens" not in torch.load(tmp_path / "pairs.pt")[0]
    run("import", tmp_path / "pairs.pt", tmp_path / "imported")
    row = OrpheusDataset(tokenizer(), field="mimi").sequence(cut).input_ids
    (tmp_path / "generated.txt").write_text(json.dumps(row))

    whole_frames = 7 * 1920
    for source, options, length in [
        ("orpheus", [], 12000),
        ("data", [], 12000),
        ("pairs.pt", [], whole_frames),
        ("imported", [], whole_frames),
        ("generated.txt", ["--like", tmp_path / "orpheus"], whole_frames),
    ]:
        run("decode", tmp_path / source, tmp_path / f"{source}-audio", *options)
        (path,) = (tmp_path / f"{source}-audio").iterdir()
        audio, rate = soundfile.read(path)
        assert rate == 24000
        np.testing.assert_allclose(audio, expected[:length], atol=1e-3)
        # The first source has shown that the model is found. Loading it again for each of the others takes long.
        monkeypatch.setattr(
            decoding, "decoder_for", lambda codec, *_: {mimi.provenance()["weights"]: mimi}[codec.weights]
        )


@pytest.mark.parametrize("command", [["decode"], ["export", "orpheus"]])
def test_of_several_fields_of_codes_one_must_be_chosen(tmp_path, command):
    cut = coded(tmp_path, "a", "Hello", 3)
    cut.custom |= coded(tmp_path, "a", "Hello", 3, "own").custom
    CutSet.from_cuts([cut]).to_file(tmp_path / "cuts.jsonl")
    assert "fields mimi and own" in run(*command, tmp_path / "cuts.jsonl", tmp_path / "out", status=2)
