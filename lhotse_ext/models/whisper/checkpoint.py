"""Loading a Whisper encoder from the hub, a transformers folder or an openai ``.pt`` file."""

import re
from pathlib import Path

import torch
from whisper.model import AudioEncoder, ResidualAttentionBlock

from lhotse_ext.errors import ConfigError
from lhotse_ext.models.sources import ModelSource, read_torch_file

_REMEDY = (
    "Pass a hub name such as openai/whisper-tiny, a folder with config.json and model.safetensors, "
    "or an openai-whisper .pt file."
)
# AudioEncoder's arguments, as each format names them.
_OPENAI_SIZES = ("n_mels", "n_audio_ctx", "n_audio_state", "n_audio_head", "n_audio_layer")
_HUB_SIZES = ("num_mel_bins", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers")
_HUB_PREFIX = re.compile(r"^(model\.)?encoder\.")
_HUB_NAMES = {
    "embed_positions.weight": "positional_embedding",
    "layers.": "blocks.",
    "self_attn_layer_norm": "attn_ln",
    "final_layer_norm": "mlp_ln",
    "layer_norm": "ln_post",
    "self_attn.q_proj": "attn.query",
    "self_attn.k_proj": "attn.key",
    "self_attn.v_proj": "attn.value",
    "self_attn.out_proj": "attn.out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def load_encoder(name: str) -> AudioEncoder:
    """openai-whisper's encoder module, in float32 on the CPU. The decoder is not kept."""
    path = Path(name).expanduser()
    sizes, weights = _read_openai(path) if path.is_file() else _read_hub(ModelSource(name, _REMEDY))
    mels, frames, width, heads, depth = sizes
    # Initialising a large model's layers takes seconds, and so does computing its sinusoids on the meta device.
    with torch.random.fork_rng(devices=[]):
        encoder = AudioEncoder(mels, frames, width, heads, n_layer=0)
    with torch.device("meta"):
        encoder.blocks.extend(ResidualAttentionBlock(width, heads) for _ in range(depth))
    try:
        encoder.load_state_dict({key: value.float() for key, value in weights.items()}, assign=True)
    except RuntimeError as error:
        raise ConfigError(
            f"The weights of {name!r} do not fit its configuration ({str(error)[:300]}). {_REMEDY}"
        ) from error
    return encoder.eval().requires_grad_(False)


def _read_openai(path: Path) -> tuple[list[int], dict[str, torch.Tensor]]:
    checkpoint = read_torch_file(path)
    try:
        sizes = [checkpoint["dims"][key] for key in _OPENAI_SIZES]
        weights = checkpoint["model_state_dict"]
    except KeyError as error:
        raise ConfigError(
            f"{path} is not an openai-whisper checkpoint: it lacks {error}. {_REMEDY}"
        ) from error
    prefix = "encoder."
    return sizes, {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}


def _read_hub(source: ModelSource) -> tuple[list[int], dict[str, torch.Tensor]]:
    config = source.config()
    if missing := [key for key in _HUB_SIZES if key not in config]:
        raise source.error(f"it is not a Whisper model (its config.json lacks {missing[0]})")
    weights = source.tensors(
        ["model.safetensors", "pytorch_model.bin"], lambda key: bool(_HUB_PREFIX.match(key))
    )
    return [config[key] for key in _HUB_SIZES], {_rename(key): value for key, value in weights.items()}


def _rename(key: str) -> str:
    key = _HUB_PREFIX.sub("", key)
    for hub_name, openai_name in _HUB_NAMES.items():
        key = key.replace(hub_name, openai_name)
    return key
