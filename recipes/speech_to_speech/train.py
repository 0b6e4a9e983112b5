"""A small language model that hears a question's embeddings, and answers in interleaved text and audio."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from lhotse_ext import SpeechToSpeechDataset, WhisperExtractor, WhisperExtractorConfig
from lhotse_ext.training import TokenModel, TrainingConfig, all_cuts, read_pair_splits, script, train
from lhotse_samplers import CutPairsSampler


@dataclass(kw_only=True)
class Config(TrainingConfig):
    data_dir: Path
    tokenizer: str | None
    whisper: str
    store_embeddings: bool
    max_source_duration: float
    max_target_duration: float
    max_question_duration: float | None
    max_length: int | None
    text_per_turn: int
    frames_per_turn: int
    width: int
    layers: int
    field: str = "snac"
    stack: int = 4  # Only finetune.py stacks frames.
    pack: bool = False
    mixture: Path | None = None


def loss(model: TokenModel, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    heard = batch["whisper_features"], batch["whisper_lens"]
    return model(batch["input_ids"], batch["labels"], *heard, position_ids=batch.get("position_ids"))


@script(Config)
def main(config: Config) -> None:
    """Train on the pairs that prepare.py wrote, alone or under torchrun. Run it again to resume."""
    pairs, dev_pairs = read_pair_splits(config.data_dir, mixture=config.mixture)
    questions, answers = all_cuts(pairs[0], side=0), all_cuts(pairs[-1], side=1)
    whisper = WhisperExtractor(WhisperExtractorConfig(config.whisper, config.device))
    dataset = SpeechToSpeechDataset(
        config.tokenizer,
        layout="after_tokenizer" if config.tokenizer else "orpheus",
        field=config.field,
        whisper=None if config.store_embeddings else whisper,
        ratio=(config.text_per_turn, config.frames_per_turn),
        max_question_duration=config.max_question_duration,
        max_length=config.max_length,
        packed=config.pack,
    )
    _, dataset.whisper_width = dataset.hearing.encoder_of(questions)
    new_sampler = partial(
        CutPairsSampler,
        max_source_duration=config.max_source_duration,
        max_target_duration=config.max_target_duration,
        pack=config.pack,
    )
    sampler = new_sampler(*pairs, shuffle=True, seed=config.seed)
    validation = None if dev_pairs is None else (dataset, new_sampler(*dev_pairs))
    torch.manual_seed(config.seed)
    vocab_size = dataset.layout_for(answers).vocab_size
    model = TokenModel(vocab_size, config.width, config.layers, prefix_width=dataset.whisper_width)
    train(model, loss, dataset, sampler, config, validation=validation)


if __name__ == "__main__":
    main()
