"""What the recipes share: reading their settings, the training loop, and a small model to train.

A recipe's ``train.py`` is::

    @dataclass(kw_only=True)
    class Config(TrainingConfig):
        data_dir: Path
        max_duration: float = 60

    def loss(model, batch):
        return model(batch["input_ids"], batch["labels"])  # The sum, and the count of what was summed.

    @script(Config)
    def main(config):
        torch.manual_seed(config.seed)
        cuts = read_cuts(config.data_dir / "cuts.jsonl.gz")
        sampler = SingleCutSampler(cuts, max_duration=config.max_duration, shuffle=True, seed=config.seed)
        train(TokenModel(vocab_size), loss, dataset, sampler, config)

    if __name__ == "__main__":
        main()
"""

from lhotse_ext.training.config import TrainingConfig
from lhotse_ext.training.loop import train
from lhotse_ext.training.models import SmallTransformer, TokenModel
from lhotse_ext.training.scripts import prepare_parts, read_cuts, read_splits, script, write_cuts

__all__ = [
    "SmallTransformer",
    "TokenModel",
    "TrainingConfig",
    "prepare_parts",
    "read_cuts",
    "read_splits",
    "script",
    "train",
    "write_cuts",
]
