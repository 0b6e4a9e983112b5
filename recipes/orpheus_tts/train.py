"""A small language model that continues a text with its audio, on Orpheus's sequences."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from lhotse_ext import OrpheusDataset
from lhotse_ext.training import TokenModel, TrainingConfig, all_cuts, read_splits, script, train
from lhotse_samplers import SingleCutSampler


@dataclass(kw_only=True)
class Config(TrainingConfig):
    data_dir: Path
    tokenizer: str
    layout: Literal["orpheus", "after_tokenizer"] | None
    speaker_prefix: bool
    remove_repeated_frames: bool
    max_tokens: int
    max_length: int | None
    mask_prompt: bool
    width: int
    layers: int
    field: str = "snac"
    pack: bool = False
    mixture: Path | None = None


def loss(model: TokenModel, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return model(batch["input_ids"], batch["labels"], position_ids=batch.get("position_ids"))


@script(Config)
def main(config: Config) -> None:
    """Train on the cuts that prepare.py wrote, alone or under torchrun. Run it again to resume."""
    cuts, dev_cuts = read_splits(config.data_dir, None, mixture=config.mixture)
    dataset = OrpheusDataset(
        config.tokenizer,
        layout=config.layout,
        speaker_prefix=config.speaker_prefix,
        mask_prompt=config.mask_prompt,
        remove_repeated_frames=config.remove_repeated_frames,
        max_length=config.max_length,
        field=config.field,
        packed=config.pack,
    )
    new_sampler = partial(SingleCutSampler, max_tokens=config.max_tokens, pack=config.pack)
    sampler = new_sampler(cuts, shuffle=True, seed=config.seed)
    validation = None if dev_cuts is None else (dataset, new_sampler(dev_cuts))
    torch.manual_seed(config.seed)
    model = TokenModel(dataset.layout_for(all_cuts(cuts)).vocab_size, config.width, config.layers)
    train(model, loss, dataset, sampler, config, validation=validation)


if __name__ == "__main__":
    main()
