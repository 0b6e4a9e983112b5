"""Half precision is opt-in, close to float32, and recorded."""

import dataclasses

import numpy as np
import pytest

from lhotse_ext import ConfigError, SnacExtractorConfig, WhisperExtractorConfig, extract
from lhotse_ext.datasets.mixed_weights import MixedWeights
from tests.support import CUDA, speech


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
        extract(cuts, {field: extractors[field]}, tmp_path / "out", progress=False)


@pytest.mark.parametrize("config", [SnacExtractorConfig, WhisperExtractorConfig])
def test_an_unknown_precision_is_refused(config):
    with pytest.raises(ConfigError, match='precision must be "float32", "float16" or "bfloat16", not \'half\''):
        config(precision="half")


def test_training_warns_of_mixed_precisions(snac, cuts, tmp_path, caplog):
    watcher = MixedWeights()
    for number, extractor in enumerate([snac, with_settings(snac, precision="bfloat16")]):
        assert "different weights" not in caplog.text
        watcher.watch(extract(cuts.subset(first=1), {"snac": extractor}, tmp_path / str(number))[0], "snac")
    assert "different weights" in caplog.text and " in bfloat16" in caplog.text
