"""The models on tensors that only claim to be on a GPU, so that a mismatch of devices fails without one."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from transformers import MimiConfig, MimiModel

from lhotse_ext.models import mimi
from lhotse_ext.models.snac import batched as snac_batched
from lhotse_ext.models.snac.codec import SnacCodec
from lhotse_ext.models.whisper import batched, decoder, windows
from lhotse_ext.models.whisper.checkpoint import load_decoder, load_encoder
from lhotse_ext.models.whisper.forced import ForcedDecoder
from tests.support import speech

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a torch that was built with CUDA")


def download(tensor):
    assert tensor.device == GPU
    return lambda: np.zeros(tensor.shape, np.float32 if tensor.is_floating_point() else np.int64)


@pytest.fixture
def on_fake_gpu(monkeypatch):
    """Moves models to the fake GPU for a block. Copies, which need streams, and TorchScript are stood in for."""
    for module in (batched, decoder, snac_batched, mimi):
        monkeypatch.setattr(module, "upload", lambda array, device: torch.from_numpy(array).to(device))
        monkeypatch.setattr(module, "download", download)
    monkeypatch.setattr("snac.layers.snake", lambda x, alpha: x + torch.sin(alpha * x).square() / alpha)
    # These keep their tensors for each device, which must not outlast the test.
    monkeypatch.setattr(windows, "_hann", windows._hann.__wrapped__)
    monkeypatch.setattr(windows, "mel_filters", windows.mel_filters.__wrapped__)

    @contextmanager
    def block(*models):
        with FakeTensorMode(allow_non_fake_inputs=True):
            for module in (module for model in models for module in model.modules()):
                for tensors in (module._parameters, module._buffers):
                    for name, tensor in tensors.items():
                        if tensor is not None:
                            tensors[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device=GPU)
            assert isinstance(torch.zeros(1), FakeTensor)
            yield

    return block


@pytest.mark.parametrize(("precision", "spacing"), [("float16", 1), ("float16", 8), ("float32", 8)])
def test_whisper(whisper_checkpoint, on_fake_gpu, precision, spacing):
    model = load_encoder(str(whisper_checkpoint))
    batch = [windows.Window(speech(seconds, 16000), spacing) for seconds in (3, 1)]
    with on_fake_gpu(model):
        encoder = batched.BatchedEncoder(model, precision)
        assert [each.shape for each in encoder.encode(batch)] == [(150, 32), (50, 32)]
        model.ln_post._parameters["bias"] = torch.zeros(32)
        with pytest.raises(RuntimeError, match="device"):
            encoder.encode(batch)


def test_the_transcribers_decoder(on_fake_gpu, monkeypatch):
    model = decoder.WhisperDecoder("openai/whisper-tiny", CPU, "float16")
    end = model.vocabulary.tokenizer.eot
    written = iter([[7, 7, 7], [7, end, 7], [end, 7], [end]])  # A fake tensor has no values to choose a token by.

    def chosen(tensor):
        return download(tensor) if tensor.is_floating_point() else lambda: (download(tensor)(), next(written))[1]

    monkeypatch.setattr(decoder, "download", chosen)
    audio = np.zeros((3, 1500, 384), np.float32)
    with on_fake_gpu(model.model):
        model._device = GPU
        model._forbidden = model._forbidden_first = model._bias_against([1])
        assert [each.tokens for each in model.decode(audio, ["de", None, "en"], True)] == [[7, 7], [7], [7, 7, 7]]
        model._forbidden_first = torch.zeros(end + 1)
        with pytest.raises(RuntimeError, match="device"):
            model.decode(audio, [None] * 3, True)


def test_the_decoder_that_segment_asks_about_a_text(on_fake_gpu):
    model, attended = load_decoder("openai/whisper-tiny").half(), []
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.float()
    with on_fake_gpu(model):
        forced = ForcedDecoder(model, torch.zeros(1500, 384), [1, 2])
        assert forced._states([3, 4, 5], attended.append).shape == (5, 384)
    assert [(each.device, each.shape) for each in attended] == [(GPU, (6, 5, 1500))] * 4


@pytest.mark.parametrize("rate", [24000, 32000])
def test_snac(snac_checkpoint, on_fake_gpu, rate):
    model = SnacCodec(str(snac_checkpoint(rate)), CPU, "float16").model
    clips = [speech(seconds, rate) for seconds in (1, 0.3)]
    with on_fake_gpu(model):
        codes = snac_batched.BatchedEncoder(model, 160).encode(clips)
    assert [len(levels[0]) for levels in codes] == [12, 4]


def test_mimi(tmp_path, on_fake_gpu):
    MimiModel(MimiConfig(num_filters=4, num_hidden_layers=1, num_quantizers=8, codebook_size=16)).save_pretrained(
        tmp_path
    )
    codec, clips = mimi.MimiCodec(str(tmp_path), CPU, 8), [speech(seconds, 24000) for seconds in (11, 0.3)]
    codec._device, codec.batch_samples = GPU, 10**7
    with on_fake_gpu(*(each for each in vars(codec).values() if isinstance(each, torch.nn.Module))):
        assert [each.shape for each in codec.encode(clips)] == [(138, 8), (4, 8)]
