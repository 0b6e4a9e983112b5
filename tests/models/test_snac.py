"""Both SNAC encoders against the snac package."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from lhotse_ext.models.cpu.products import aligned
from lhotse_ext.models.snac import fused, kernels, layout
from lhotse_ext.models.snac.batched import BatchedEncoder
from lhotse_ext.models.snac.codec import SNAC, SnacCodec
from lhotse_ext.models.snac.fused import FusedEncoder
from lhotse_ext.models.snac.untrained import ARCHITECTURES, write_untrained_checkpoint
from tests.support import CUDA, speech, torch_threads


@torch.no_grad()
def assert_same_codes(model, clips, results):
    """At least 99.9% equal snac's on each clip alone, and a frame's first difference is a near tie."""
    equal, seen = [], set()
    for clip, levels in zip(clips, results, strict=True):
        residual = model.encoder(model.preprocess(torch.from_numpy(clip)[None, None]))
        expected = [codes[0].numpy() for codes in model.quantizer(residual)[1]]
        assert [len(codes) for codes in levels] == [len(codes) for codes in expected]
        diverged = np.zeros(len(expected[0]), bool)
        for quantizer, ours, theirs in zip(model.quantizer.quantizers, levels, expected, strict=True):
            latents = quantizer.in_proj(torch.nn.functional.avg_pool1d(residual, quantizer.stride))[0].T
            differs = (ours != theirs).reshape(len(diverged), -1)
            for i in np.flatnonzero(differs & ~diverged[:, None]):
                candidates = quantizer.codebook.weight[[int(ours[i]), int(theirs[i])]]
                assert torch.cosine_similarity(latents[i], candidates).diff().abs() < 1e-5
            diverged |= differs.any(axis=1)
            residual = residual - quantizer(residual)[0]
            equal += list(ours == theirs)
            seen |= set(theirs)
    assert np.mean(equal) >= 0.999
    assert len(seen) > min(len(equal), 4096) / 4, "weights that use so few codes would hide a fault"


@pytest.fixture(scope="module")
def model(snac_checkpoint):
    return SNAC.from_pretrained(snac_checkpoint())


@pytest.mark.parametrize(("rate", "count"), [(24000, 19_842_914), (32000, 54_546_338), (44100, 54_546_338)])
def test_architectures_have_the_published_parameter_counts(rate, count):
    with torch.device("meta"):
        assert sum(each.numel() for each in SNAC(**ARCHITECTURES[rate]).parameters()) == count


def test_fused_codes_equal_snacs(model):
    around_frames_and_chunks = [1, 2047, 2048, 2049, 24576, 24577, 49152 + 2048]
    clips = [speech(3, 24000, 5)[:size] for size in around_frames_and_chunks] + [speech(9, 24000, 20)]
    clips += [np.zeros(5000, np.float32), np.sign(speech(0.5, 24000, 1))]
    assert_same_codes(model, clips, FusedEncoder(model).encode(clips))


@pytest.mark.parametrize(
    "config", [{}, {"encoder_rates": [3, 2, 7]}, {"encoder_rates": [8, 2], "encoder_dim": 96}], ids=str
)
def test_fused_latents_equal_snacs_at_any_length(tmp_path, config):
    config = ARCHITECTURES[24000] | {"decoder_dim": 16} | config
    model = SNAC.from_pretrained(write_untrained_checkpoint(tmp_path, speech(0.5, 24000, 1), config))
    assert fused.supports(model)
    encoder, block = FusedEncoder(model), layout.block_length(model)
    for blocks in (1, 2, 3, 7, 11, 12, 13, 25):
        clip = speech(3, 24000, 7)[: blocks * block]
        with torch.no_grad():
            expected = model.encoder(torch.from_numpy(clip)[None, None])[0].T.numpy()
        np.testing.assert_allclose(encoder.latents(clip), expected, atol=1e-3)


def test_fused_codes_do_not_depend_on_the_number_of_threads(model):
    clips, results = [speech(7.3, 24000, 3), speech(0.4, 24000, 11)], []
    for threads in (1, 2, 5):
        with torch_threads(threads):
            results.append([np.concatenate(levels).tolist() for levels in FusedEncoder(model).encode(clips)])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("alpha", [1e-6, 1e-3, 0.1, 1, -3, 30, 1e3, 1e6])
@pytest.mark.parametrize("scale", [1e-3, 1, 100, 1e6, 1e12])
def test_snake_is_as_exact_as_its_float32_input(alpha, scale):
    x = aligned(np.random.default_rng(0).normal(0, scale, (500, 48)))
    y, alpha = aligned(x), np.float32(alpha)
    kernels.apply_snake(y, aligned(kernels.snake_parameters(np.full(48, alpha))))
    exact = x + np.sin(np.float64(alpha) * x) ** 2 / np.float64(alpha + np.float32(1e-9))
    assert (np.abs(y - exact) <= 6e-7 * np.abs(x)).all()


@pytest.mark.parametrize("broken", [None, "snake", "codebook", "cache"])
def test_faulty_kernels_give_a_warning_and_torchs_codes(snac_checkpoint, model, monkeypatch, caplog, broken):
    def refuse(*arguments):
        raise EOFError("Ran out of input")  # As from an empty file in the cache.

    parameters, quantizer = kernels.snake_parameters, fused._quantizer
    if broken == "snake":
        monkeypatch.setattr(kernels, "snake_parameters", lambda alpha: parameters(alpha) * [[1], [1.002]])
    elif broken == "codebook":
        monkeypatch.setattr(fused, "_quantizer", lambda q: quantizer(q)._replace(directions=-quantizer(q).directions))
    elif broken == "cache":
        monkeypatch.setattr(fused, "run_blocks", refuse)
    codec, clip = SnacCodec(str(snac_checkpoint()), torch.device("cpu")), speech(1, 24000, 2)
    assert_same_codes(model, [clip], [layout.to_levels(codec.encode([clip])[0], model.vq_strides)])
    assert isinstance(codec._encoder, BatchedEncoder if broken else FusedEncoder)
    assert caplog.text.count("Not using the fast CPU kernels for SNAC") == bool(broken)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("rate", ARCHITECTURES)
def test_batched_codes_equal_snacs_on_each_clip_alone(snac_checkpoint, rate, device):
    clips = [speech(seconds, rate, 4 * i) for i, seconds in enumerate([0.3, 1.2, 0.01, 0.75])]
    encoder = BatchedEncoder(SnacCodec(str(snac_checkpoint(rate)), torch.device(device)).model, batch_seconds=2.5)
    assert_same_codes(SNAC.from_pretrained(snac_checkpoint(rate)), clips, encoder.encode(clips))


@pytest.mark.parametrize(("rate", "seconds", "piece"), [(24000, 2.1, 0.5), (44100, 2.1, 0.8)])
def test_codes_of_pieces_equal_those_of_the_whole(snac_checkpoint, rate, seconds, piece):
    model, clips = SNAC.from_pretrained(snac_checkpoint(rate)), [speech(seconds, rate, 30)]
    assert_same_codes(model, clips, BatchedEncoder(model, 0, piece_seconds=piece).encode(clips))


def test_a_forked_child_can_use_a_model_that_its_parent_only_loaded(snac_checkpoint):
    script = (
        "import multiprocessing, sys, numpy, torch; from lhotse_ext import *; torch.set_num_threads(2)\n"
        "snac = SnacExtractor(SnacExtractorConfig(sys.argv[1], 'cpu')); snac.provenance()\n"
        "def encode(): return snac.encode(numpy.ones(5000, 'f4'), 24000).shape\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: print(pool.apply_async(encode).get(60))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, snac_checkpoint()], text=True) == "(3, 7)\n"


def test_slots_are_depth_first():
    levels = [np.array([0, 1]), np.arange(10, 14), np.arange(20, 28)]
    frames = layout.to_frames(levels, [4, 2, 1])
    assert frames.tolist() == [[0, 10, 20, 21, 11, 22, 23], [1, 12, 24, 25, 13, 26, 27]]
    assert [each.tolist() for each in layout.to_levels(frames, [4, 2, 1])] == [each.tolist() for each in levels]
    assert layout.slot_levels([8, 4, 2, 1]).tolist() == [0, 1, 2, 3, 3, 2, 3, 3, 1, 2, 3, 3, 2, 3, 3]
