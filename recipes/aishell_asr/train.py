from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from lhotse_ext import CharacterVocabulary, LfrAsrDataset, supervision_segments
from lhotse_ext.training import SmallTransformer, TrainingConfig, read_splits, script, train
from lhotse_ext.training.ctc import choose_ctc_loss
from lhotse_samplers import SingleCutSampler


@dataclass(kw_only=True)
class Config(TrainingConfig):
    data_dir: Path
    part: str | None = None
    mixture: Path | None = None
    m: int = 4
    n: int = 3
    centered: bool = False
    max_duration: float = 200
    max_clip_duration: float | None = 30
    width: int = 144
    layers: int = 4


class Recognizer(torch.nn.Module):
    """Stacked frames to log probabilities of characters. Id 0 is CTC's blank."""

    def __init__(self, feature_dim: int, vocab_size: int, width: int, layers: int) -> None:
        super().__init__()
        self.encoder = SmallTransformer(width, layers, causal=False)
        self.projection = torch.nn.Linear(feature_dim, width)
        self.head = torch.nn.Linear(width, vocab_size)

    def forward(self, inputs: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.projection(inputs), lengths)).float().log_softmax(dim=-1)


@script(Config)
def main(config: Config) -> None:
    """Train a small CTC model on characters."""
    cuts, dev_cuts = read_splits(config.data_dir, config.part, mixture=config.mixture)
    vocabulary = CharacterVocabulary.load(config.data_dir / "vocabulary.json")
    stacking = {"m": config.m, "n": config.n, "centered": config.centered}
    new_dataset = partial(LfrAsrDataset, vocabulary, **stacking, max_duration=config.max_clip_duration)
    new_sampler = partial(SingleCutSampler, max_duration=config.max_duration, group_by_length=True)
    dataset = new_dataset(training=True, seed=config.seed)
    sampler = new_sampler(cuts, shuffle=True, seed=config.seed)
    validation = None if dev_cuts is None else (new_dataset(), new_sampler(dev_cuts))
    ctc_loss = choose_ctc_loss()

    def loss(model: Recognizer, batch: dict) -> tuple[torch.Tensor, int]:
        segments, texts = supervision_segments(batch["supervisions"])
        labels = [vocabulary.encode(text) for text in texts]
        return ctc_loss(model(batch["inputs"], batch["input_lens"]), segments, labels), sum(map(len, labels))

    torch.manual_seed(config.seed)
    model = Recognizer(dataset.feature_dim, len(vocabulary), config.width, config.layers)
    train(model, loss, dataset, sampler, config, validation=validation)


if __name__ == "__main__":
    main()
