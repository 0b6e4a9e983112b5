"""Loading Whisper, or its encoder alone, from the hub, a transformers folder or an openai ``.pt`` file."""

import re
from pathlib import Path
from typing import TypeVar

import torch
from whisper.model import AudioEncoder, ResidualAttentionBlock, TextDecoder

from lhotse_ext.errors import ConfigError
from lhotse_ext.files import user_path
from lhotse_ext.models.sources import ModelSource, read_torch_file

_Half = TypeVar("_Half", bound=torch.nn.Module)

_REMEDY = (
    "Pass a hub name such as openai/whisper-tiny, a folder with config.json and model.safetensors, "
    "or an openai-whisper .pt file."
)
# The arguments of AudioEncoder and TextDecoder, as each format names them.
_OPENAI_SIZES = {
    "encoder": ("n_mels", "n_audio_ctx", "n_audio_state", "n_audio_head", "n_audio_layer"),
    "decoder": ("n_vocab", "n_text_ctx", "n_text_state", "n_text_head", "n_text_layer"),
}
_HUB_SIZES = {
    "encoder": ("num_mel_bins", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    "decoder": ("vocab_size", "max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers"),
}
_HUB_NAMES = {
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "layers.": "blocks.",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "attn_layer_norm": "attn_ln",
    "final_layer_norm": "mlp_ln",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}
_LAST_NORM = {"encoder": "ln_post", "decoder": "ln"}


def load_encoder(name: str, as_stored: bool = False) -> AudioEncoder:
    """openai-whisper's encoder module, in float32 on the CPU. The decoder is not kept.

    :param as_stored: leave the linear layers' matrices in the checkpoint's type, for a caller who will convert them.
    """
    (mels, frames, width, heads, depth), weights = _read(name, "encoder")
    # Initialising a large model's layers takes seconds, and so does computing its sinusoids on the meta device.
    with torch.random.fork_rng(devices=[]):
        encoder = AudioEncoder(mels, frames, width, heads, n_layer=0)
    with torch.device("meta"):
        encoder.blocks.extend(ResidualAttentionBlock(width, heads) for _ in range(depth))
    return _fill(encoder, weights, name, as_stored)


def load_decoder(name: str) -> TextDecoder:
    """openai-whisper's decoder module, in float32 on the CPU."""
    (vocabulary, length, width, heads, depth), weights = _read(name, "decoder")
    with torch.random.fork_rng(devices=[]):
        decoder = TextDecoder(1, length, width, heads, n_layer=0)
    with torch.device("meta"):
        decoder.token_embedding = torch.nn.Embedding.from_pretrained(torch.empty(vocabulary, width))
        decoder.blocks.extend(ResidualAttentionBlock(width, heads, cross_attention=True) for _ in range(depth))
    return _fill(decoder, weights, name)


def _fill(module: _Half, weights: dict[str, torch.Tensor], name: str, as_stored: bool = False) -> _Half:
    kept = {key for key, value in weights.items() if as_stored and key.startswith("blocks.") and value.ndim == 2}
    try:
        module.load_state_dict(
            {key: each if key in kept else each.float() for key, each in weights.items()}, assign=True
        )
    except RuntimeError as error:
        raise ConfigError(
            f"The weights of {name!r} do not fit its configuration ({str(error)[:300]}). {_REMEDY}"
        ) from error
    return module.eval().requires_grad_(False)


def _read(name: str, half: str) -> tuple[list[int], dict[str, torch.Tensor]]:
    """The sizes and weights of the ``"encoder"`` or the ``"decoder"``."""
    path = user_path(name)
    return _read_openai(path, half) if path.is_file() else _read_hub(ModelSource(name, _REMEDY), half)


def _read_openai(path: Path, half: str) -> tuple[list[int], dict[str, torch.Tensor]]:
    checkpoint = read_torch_file(path)
    try:
        sizes = [checkpoint["dims"][key] for key in _OPENAI_SIZES[half]]
        weights = checkpoint["model_state_dict"]
    except KeyError as error:
        raise ConfigError(f"{path} is not an openai-whisper checkpoint: it lacks {error}. {_REMEDY}") from error
    prefix = f"{half}."
    return sizes, {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}


def _read_hub(source: ModelSource, half: str) -> tuple[list[int], dict[str, torch.Tensor]]:
    config = source.config()
    if missing := [key for key in _HUB_SIZES[half] if key not in config]:
        raise source.error(f"it is not a Whisper model (its config.json lacks {missing[0]})")
    if half == "decoder" and config.get("tie_word_embeddings") is False:
        raise source.error("its output layer is not tied to its embeddings, as Whisper's is")
    prefix = re.compile(rf"^(model\.)?{half}\.")
    weights = source.tensors(["model.safetensors", "pytorch_model.bin"], lambda key: bool(prefix.match(key)))
    renamed = {_rename(prefix.sub("", key), half): value for key, value in weights.items()}
    return [config[key] for key in _HUB_SIZES[half]], renamed


def _rename(key: str, half: str) -> str:
    for hub_name, openai_name in _HUB_NAMES.items():
        key = key.replace(hub_name, openai_name)
    return key.replace("layer_norm", _LAST_NORM[half])
