"""Whisper in 16-bit integers: its sums, its values against transformers', its memory and its refusals."""

import gc
import weakref

import numba
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from lhotse import CutSet
from transformers import WhisperConfig, WhisperModel

from lhotse_ext import ConfigError, DataError
from lhotse_ext.cli import main
from lhotse_ext.models.cpu import vectors
from lhotse_ext.models.cpu.integers import RUN, Scaled, scale_lanes, scale_rows
from lhotse_ext.models.cpu.vectors import LANES, add_product, constant, load, store
from lhotse_ext.models.whisper import checkpoint, encoder, fused, int16_kernels
from lhotse_ext.models.whisper.encoder import WhisperEncoder
from tests.models.test_whisper import CPU, TINY, by_transformers
from tests.support import speech, torch_threads, write_whisper

pytestmark = pytest.mark.skipif(not fused.supported(), reason="about the kernels")


def in_int16(model, **settings):
    return WhisperEncoder(str(model), CPU, precision="int16", **settings)


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@numba.njit
def _scale_lanes(x, pairs, steps):
    store(steps, 0, scale_lanes(x, 0, len(x), (pairs, 0, LANES)))


def scaled_both_ways(runs):
    """Each of ``(LANES, count)`` as a row and as a lane. Both have pairs ``(LANES, RUN // 2)``."""
    rows = Scaled(np.zeros((LANES, RUN // 2), np.int32), np.zeros((LANES, 1), np.float32))
    scale_rows(runs, runs.shape[1], rows)
    pairs, steps = np.zeros((RUN // 2, LANES), np.int32), np.zeros((LANES, 1), np.float32)
    _scale_lanes(runs.T.copy(), pairs, steps)
    return rows, Scaled(pairs.T.copy(), steps)


def extreme_runs(count):
    """Shapes that reach the bound with themselves: flat ones of every breadth, down to a single value, and noise."""
    runs = (np.arange(count) < np.geomspace(1, count, LANES)[:, None]).astype(np.float32)
    runs[1], runs[2] = -runs[-1], np.random.default_rng(0).normal(size=count)
    return runs


@pytest.mark.parametrize("count", [1, 5, 64, RUN - 1, RUN])
@pytest.mark.parametrize("size", [0, 1e-44, 1e-23, 1e-19, 1e-15, 1e-6, 1, 1e17])
def test_no_sum_can_leave_32_bits(count, size):
    runs = extreme_runs(count) * np.float32(size)
    both = scaled_both_ways(runs)
    rows, lanes = (each.pairs.view(np.int16).astype(np.int64) for each in both)
    largest = (np.abs(rows) @ np.abs(lanes).T).max()
    assert largest < 2**31
    assert largest > 0.99 * 2**31 or size < 1e-6 or count < 4  # No bit is wasted.
    for integers, (_, steps) in zip((rows, lanes), both, strict=True):
        assert (np.abs(integers[:, :count] * steps - runs) <= 0.51 * steps).all() and not integers[:, count:].any()


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, np.int32(-1).view(np.float32), 3e38, -1e20])
def test_a_run_without_a_finite_norm_becomes_zeros_that_give_nan_and_spoils_no_other(value):
    runs = extreme_runs(RUN)
    sound = scaled_both_ways(runs)
    runs[0, 7] = value
    for (pairs, steps), expected in zip(scaled_both_ways(runs), sound, strict=True):
        assert not pairs[0].any() and not np.isfinite(steps[0])
        assert np.array_equal(pairs[1:], expected.pairs[1:]) and np.array_equal(steps[1:], expected.steps[1:])


@pytest.mark.parametrize("features", [[], ["avxvnni"], ["avx512bw"], ["avx512bw", "avx512vnni"]], ids=str)
def test_every_instruction_set_gives_the_exact_sums(features, monkeypatch):
    if not all(map(vectors.has_feature, features)):
        pytest.skip("this processor lacks it")
    monkeypatch.setattr(vectors, "has_feature", features.__contains__)

    @numba.njit
    def multiply(rows, panel, sums):
        for row in range(len(rows)):
            total = constant(0.0)
            for k in range(len(panel)):
                total = add_product(rows, row * len(panel) + k, load(panel, k * LANES), total)
            store(sums, row * LANES, total)

    (rows, _), (lanes, _) = scaled_both_ways(extreme_runs(RUN))
    sums = np.zeros((LANES, LANES), np.int32)
    multiply(rows, lanes.T.copy(), sums)
    assert np.array_equal(sums, rows.view(np.int16).astype(np.int64) @ lanes.view(np.int16).T)
    assert ("vpdpwssd" in multiply.inspect_asm(multiply.signatures[0])) == ("vnni" in str(features))


def test_tiny_is_close_to_transformers():
    clip = speech(5.37, 16000, 1)
    (ours,), exact = (
        in_int16(TINY).encode([clip]),
        by_transformers(WhisperModel.from_pretrained(TINY).encoder, clip)[-1],
    )
    assert 1e-5 < error(ours, exact) < 1e-3
    assert torch.cosine_similarity(torch.from_numpy(ours), torch.from_numpy(exact)).min() > 0.9999


@pytest.mark.parametrize(("width", "heads"), [(32, 2), (RUN + 14, 2)], ids=["small", "odd heads and a short last run"])
def test_every_layer_of_a_half_precision_checkpoint_is_close_to_transformers(tmp_path, width, heads):
    torch.manual_seed(0)
    sizes = {"d_model": width, "encoder_ffn_dim": 4 * width, "init_std": width**-0.5, "decoder_layers": 0}
    model = WhisperModel(WhisperConfig(encoder_layers=2, encoder_attention_heads=heads, **sizes)).eval()
    for each in model.encoder.layers.parameters():
        each.data += torch.randn_like(each) * (each.ndim == 1) / 4  # The biases begin as zeros.
    del model.decoder
    model.half().save_pretrained(tmp_path)
    clip = speech(2.01, 16000)
    for layer, exact in enumerate(by_transformers(model.float().encoder, clip)):
        assert error(*in_int16(tmp_path, layer=layer).encode([clip]), exact) < 1e-3


@pytest.mark.parametrize("spacing", [1, 8])
def test_values_are_close_to_float32_and_depend_on_no_thread_or_batch(whisper_checkpoint, spacing):
    clips = [speech(31, 16000), np.zeros(999, np.float32), speech(1.1, 16000) * 1e-4, np.ones(1, np.float32)]
    clips += [speech(frames / 50, 16000, 9) * 100 for frames in (47, 96, 97)]
    ours = in_int16(whisper_checkpoint, spacing=spacing)
    with torch_threads(1):
        alone = [ours.encode([clip])[0] for clip in clips]
    with torch_threads(3):
        assert all(map(np.array_equal, ours.encode(clips[::-1])[::-1], alone))
    assert max(map(error, alone, WhisperEncoder(str(whisper_checkpoint), CPU, spacing=spacing).encode(clips))) < 1e-3


def test_no_value_depends_on_what_an_earlier_block_left_in_the_scratch(whisper_checkpoint, monkeypatch):
    ours, clips = in_int16(whisper_checkpoint, spacing=8), [speech(seconds, 16000) for seconds in (0.3, 1.3)]
    expected, scratch = ours.encode(clips), ours._encoder._scratch

    def spoiled():
        room = scratch()
        for array in (room.frames, *room.inputs, *room.hidden, room.scores, room.weights):
            array.view(np.float32).fill(np.nan)
        return room

    monkeypatch.setattr(ours._encoder, "_scratch", spoiled)
    assert all(map(np.array_equal, ours.encode(clips), expected))


def test_audio_that_is_not_finite_is_refused_and_leaves_nothing_behind(whisper_checkpoint):
    ours, clip = in_int16(whisper_checkpoint), speech(1, 16000)
    before = ours.encode([clip])
    with pytest.raises(DataError, match="not finite"):
        ours.encode([np.full(999, np.nan, np.float32)])
    assert np.array_equal(ours.encode([clip]), before)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("fc1.weight", np.nan, "not finite, even in float32"),
        ("self_attn.q_proj.weight", 1e25, "overflows on a test signal"),
        ("fc2.bias", 1e20, "overflows on a test signal"),  # The next norm's variance does, and would leave its bias.
    ],
)
def test_weights_that_give_no_finite_values_are_refused_with_the_cause(tmp_path, name, value, message):
    model = write_whisper(tmp_path)
    model.model.encoder.layer_norm.bias.data += 1
    model.model.encoder.layers[0].get_parameter(name).data.view(-1)[3] = value
    model.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=message):
        in_int16(tmp_path)


def test_nothing_of_the_checkpoint_is_kept_and_half_precision_is_never_widened_as_a_whole(tmp_path, monkeypatch):
    write_whisper(tmp_path).half().save_pretrained(tmp_path)
    storages, types = [], set()

    def load_encoder(*arguments, **options):
        model = checkpoint.load_encoder(*arguments, **options)
        storages.extend(weakref.ref(each.untyped_storage()) for each in model.state_dict().values())
        types.update(each.dtype for each in model.blocks.parameters() if each.ndim == 2)
        return model

    monkeypatch.setattr(encoder, "load_encoder", load_encoder)
    ours = in_int16(tmp_path)
    gc.collect()
    assert types == {torch.float16} and storages and all(each() is None for each in storages)
    assert ours.weights == WhisperEncoder(str(tmp_path), CPU).weights


def test_it_is_refused_where_the_kernels_do_not_run(whisper_checkpoint, monkeypatch):
    with pytest.raises(ConfigError, match=r"the device is cuda:0\. Pass --device cpu"):
        WhisperEncoder(str(whisper_checkpoint), torch.device("cuda:0"), precision="int16")
    with pytest.raises(ConfigError, match="the backend is torch"):
        in_int16(whisper_checkpoint, backend="torch")
    monkeypatch.setattr(int16_kernels, "keys_and_values", lambda *arguments: None)
    with pytest.raises(ConfigError, match=r"cannot compute in int16: .* from its values in float32"):
        in_int16(whisper_checkpoint)
    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    with pytest.raises(ConfigError, match="NUMBA_DISABLE_JIT is set"):
        in_int16(whisper_checkpoint)
    monkeypatch.setattr(fused, "supported", lambda: False)
    with pytest.raises(ConfigError, match="x86-64 processor with AVX2"):
        in_int16(whisper_checkpoint)


def test_a_folder_records_it_and_goes_on_in_it(whisper_checkpoint, cuts, tmp_path):
    def run(count, *options):
        cuts.subset(first=count).to_file(tmp_path / "cuts.jsonl")
        paths = tmp_path / "cuts.jsonl", tmp_path / "out", "--whisper", whisper_checkpoint
        return CliRunner().invoke(main, ["extract", *map(str, paths), "--device", "cpu", *options])

    assert run(1, "--precision", "int16").exit_code == run(2).exit_code == 0
    done = CutSet.from_file(tmp_path / "out/cuts.jsonl.gz")
    assert [cut.whisper_info["precision"] for cut in done] == ["int16", "int16"]
    refused = run(3, "--precision", "float32")
    assert refused.exit_code == 2 and "precision was 'int16'" in refused.output
