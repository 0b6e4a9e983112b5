"""A small language model that continues a text with its audio, on Orpheus's sequences."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from lhotse_ext import OrpheusDataset
from lhotse_ext.training import TokenModel, TrainingConfig, read_cuts, script, train
from lhotse_samplers import SingleCutSampler


@dataclass(kw_only=True)
class Config(TrainingConfig):
    data_dir: Path
    tokenizer: str
    layout: Literal["orpheus", "after_tokenizer"]
    speaker_prefix: bool
    remove_repeated_frames: bool
    max_tokens: int
    max_length: int | None
    mask_prompt: bool
    width: int
    layers: int


def loss(model: TokenModel, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return model(batch["input_ids"], batch["labels"])


@script(Config)
def main(config: Config) -> None:
    """Train on the cuts that prepare.py wrote, alone or under torchrun. Run it again to resume."""
    cuts = read_cuts(config.data_dir / "cuts.jsonl.gz")
    dataset = OrpheusDataset(
        config.tokenizer,
        layout=config.layout,
        speaker_prefix=config.speaker_prefix,
        mask_prompt=config.mask_prompt,
        remove_repeated_frames=config.remove_repeated_frames,
        max_length=config.max_length,
    )
    sampler = SingleCutSampler(cuts, max_tokens=config.max_tokens, shuffle=True, seed=config.seed)
    torch.manual_seed(config.seed)
    train(TokenModel(dataset.layout.vocab_size, config.width, config.layers), loss, dataset, sampler, config)


if __name__ == "__main__":
    main()
