"""What the recipes share: reading their settings, the training loop, a small model, and fine-tuning a real one.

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
        cuts, _ = read_splits(config.data_dir, "train")
        sampler = SingleCutSampler(cuts, max_duration=config.max_duration, shuffle=True, seed=config.seed)
        train(TokenModel(vocab_size), loss, dataset, sampler, config)

    if __name__ == "__main__":
        main()
"""

from lhotse_ext.training.answering import Answer, AnswerTally, input_batches, write_answers
from lhotse_ext.training.config import GenerationConfig, TrainingConfig, script
from lhotse_ext.training.data import (
    all_cuts,
    prepare_parts,
    prepare_splits,
    read_cuts,
    read_held_out,
    read_pair_splits,
    read_splits,
    write_cuts,
    write_parts,
)
from lhotse_ext.training.finetuning import FinetuningConfig, extend_vocabulary, finetune, load_language_model
from lhotse_ext.training.loop import train
from lhotse_ext.training.models import SmallTransformer, TokenModel
from lhotse_ext.training.screening import checked_loaders
from lhotse_ext.training.speech_model import SpeechLanguageModel
from lhotse_ext.training.tuning import tuning

__all__ = [
    "Answer",
    "AnswerTally",
    "FinetuningConfig",
    "GenerationConfig",
    "SmallTransformer",
    "SpeechLanguageModel",
    "TokenModel",
    "TrainingConfig",
    "all_cuts",
    "checked_loaders",
    "extend_vocabulary",
    "finetune",
    "input_batches",
    "load_language_model",
    "prepare_parts",
    "prepare_splits",
    "read_cuts",
    "read_held_out",
    "read_pair_splits",
    "read_splits",
    "script",
    "train",
    "tuning",
    "write_answers",
    "write_cuts",
    "write_parts",
]
