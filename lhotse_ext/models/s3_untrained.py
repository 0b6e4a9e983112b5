"""Stand-ins for Chatterbox's files, to try the voice cloning recipe without its download."""

import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from lhotse_ext.files import replacing
from lhotse_ext.models.s3 import new_network
from lhotse_ext.models.speaker import VoiceNetwork


def write_untrained_chatterbox(folder: Path, seed: int = 0) -> Path:
    """Write a voice encoder and a small S3 tokenizer with random weights, and a tokenizer of ASCII characters.

    The provenance of whatever is extracted with them says ``untrained``.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        voice, s3 = VoiceNetwork(), new_network(width=64, layers=1)
        for weight in [*voice.parameters(), *s3.parameters()]:
            if weight.ndim > 1:  # At torch's smaller default scale, nearly all audio would give the same output.
                torch.nn.init.kaiming_normal_(weight)
    folder.mkdir(parents=True, exist_ok=True)
    for name, prefix, network in [("ve", "", voice), ("s3gen", "tokenizer.", s3)]:
        tensors = {**network.state_dict(), "untrained": torch.ones(1)}
        with replacing(folder / f"{name}.safetensors") as scratch:
            save_file({prefix + key: value for key, value in tensors.items()}, scratch)

    special = ["[STOP]", "[UNK]", "[SPACE]", "[START]"]
    symbols = [*special, *string.ascii_letters, *string.digits, *string.punctuation]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, [], unk_token="[UNK]"))
    tokenizer.add_special_tokens(special)
    with replacing(folder / "tokenizer.json") as scratch:
        tokenizer.save(str(scratch))
    return folder
