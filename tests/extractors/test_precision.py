"""Half precision is close to float32, checked against it, and recorded."""

import dataclasses

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from lhotse import CutSet

from lhotse_ext import ConfigError, SnacExtractorConfig, WhisperExtractor, WhisperExtractorConfig, extract
from lhotse_ext.cli import main
from lhotse_ext.models.whisper.windows import Window
from tests.support import CUDA, speech, write_whisper


def with_settings(extractor, **settings):
    return type(extractor)(dataclasses.replace(extractor.config, **settings))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("precision", "error", "equal"), [("float16", 3e-3, 0.8), ("bfloat16", 3e-2, 0.4)])
def test_half_precision_is_close_to_float32(whisper, snac, device, precision, error, equal):
    clips = [speech(0.7, 16000, 3), speech(0.5, 16000, 9)]
    exact, half = (
        [np.concatenate(each.encode_batch(clips, 16000)) for each in pair]
        for pair in ([whisper, snac], [with_settings(x, device=device, precision=precision) for x in (whisper, snac)])
    )
    assert [each.dtype for each in half] == [np.float32, np.int16]
    assert error / 100 < np.linalg.norm(half[0] - exact[0]) / np.linalg.norm(exact[0]) < error
    assert np.mean(half[1] == exact[1]) > equal


@pytest.mark.parametrize("field", ["whisper", "snac"])
def test_half_precision_is_recorded_and_never_mixed_with_float32(extractors, cuts, tmp_path, field):
    half = with_settings(extractors[field], precision="bfloat16")
    cut = extract(cuts.subset(first=1), {field: half}, tmp_path / "out", progress=False)[0]
    assert cut.custom[f"{field}_info"]["precision"] == "bfloat16"
    with pytest.raises(ConfigError, match="precision was 'bfloat16' and is now 'float32'"):
        extract(cuts, {field: with_settings(extractors[field], precision="float32")}, tmp_path / "out", progress=False)


@pytest.mark.parametrize("config", [SnacExtractorConfig, WhisperExtractorConfig])
def test_an_unknown_precision_is_refused(config):
    with pytest.raises(ConfigError, match=r'precision must be .*"float32", "float16" or "bfloat16", not \'half\''):
        config(precision="half")


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_whisper_alone_takes_half_precision_by_default_and_only_on_a_gpu(whisper, snac, device):
    recorded = [with_settings(each, device=device).provenance().get("precision") for each in (whisper, snac)]
    assert recorded == ["float16" if device == "cuda" else None, None]


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_window_that_overflows_in_float16_gets_the_values_of_float32(tmp_path, device):
    model, clip = write_whisper(tmp_path), speech(0.7, 16000)
    with torch.no_grad():
        model.model.encoder.layers[0].fc1.weight.copy_(model.model.encoder.layers[0].fc1.weight.half() * 2**15)
    model.half().save_pretrained(tmp_path)
    half, exact = (WhisperExtractorConfig(tmp_path, device, precision=name) for name in ("float16", "float32"))
    encoder = WhisperExtractor(half).model
    assert not np.isfinite(*encoder._encoder.encode([Window(clip)])).any()
    np.testing.assert_allclose(encoder.encode([clip])[0], WhisperExtractor(exact).encode(clip, 16000), atol=1e-3)


def test_half_precision_that_is_far_from_float32_is_refused_before_anything_is_stored(tmp_path, cuts):
    """Keys with a large common part, which changes no attention in float32 but leaves no digits in half precision."""
    model = write_whisper(tmp_path / "model")
    with torch.no_grad():
        layer = model.model.encoder.layers[0]
        layer.self_attn_layer_norm.bias[0], layer.self_attn_layer_norm.weight[0] = 100, 0
        layer.self_attn.q_proj.weight[:, 0] = layer.self_attn.v_proj.weight[:, 0] = 0
        layer.self_attn.k_proj.weight[:, 0] = 400
    model.save_pretrained(tmp_path / "model")
    half = WhisperExtractor(WhisperExtractorConfig(tmp_path / "model", "cpu", precision="float16"))
    with pytest.raises(ConfigError, match="Pass --precision float32 --overwrite"):
        extract(cuts, {"whisper": half}, tmp_path / "out", progress=False)
    assert not list((tmp_path / "out").rglob("*.h5"))
    exact = with_settings(half, precision="float32")
    assert len(extract(cuts, {"whisper": exact}, tmp_path / "out", overwrite=True, progress=False)) == len(cuts)


def test_windows_that_overflowed_do_not_pass_the_check_for_the_others(whisper, monkeypatch):
    encoder = with_settings(whisper, device="cpu", precision="float16").model
    encode, long, short = encoder._encoder.encode, speech(0.9, 16000), speech(0.2, 16000)

    def badly(windows):
        return [each * (np.inf if len(each) > 10 else 2) for each in encode(windows)]

    monkeypatch.setattr(encoder._encoder, "encode", badly)
    encoder.encode([long])
    with pytest.raises(ConfigError, match="more than rounding explains"):
        encoder.encode([long, short])


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("begun", ["float32", "float16"])
def test_a_folder_goes_on_in_the_precision_that_it_was_begun_with(whisper, cuts, tmp_path, begun, device):
    first = extract(cuts.subset(first=1), {"whisper": with_settings(whisper, precision=begun)}, tmp_path / "out")[0]
    auto = with_settings(whisper, device=device)
    own = auto.provenance()
    done = extract(cuts.subset(first=2), {"whisper": auto}, tmp_path / "out")
    assert [cut.whisper_info.get("precision", "float32") for cut in done] == [begun, begun]
    assert done[0].whisper == first.whisper and auto.provenance() == own


def test_the_command_sets_the_window_and_the_precision_of_whisper_alone(whisper, snac, cuts, tmp_path):
    cuts.subset(first=1).to_file(tmp_path / "cuts.jsonl")
    command = ["extract", str(tmp_path / "cuts.jsonl"), str(tmp_path / "out"), "--snac", snac.config.model]
    command += ["--window", "thin", "--precision", "bfloat16"]
    assert "--window is a setting of Whisper" in CliRunner().invoke(main, command).output
    assert CliRunner().invoke(main, [*command, "--whisper", whisper.config.model]).exit_code == 0
    (cut,) = CutSet.from_file(tmp_path / "out/cuts.jsonl.gz")
    assert (cut.whisper_info["window"], cut.whisper_info["precision"]) == ("thin", "bfloat16")
    assert "precision" not in cut.snac_info
