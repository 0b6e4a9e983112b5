"""A small language model that hears a question's embeddings, and answers in interleaved text and audio."""

from dataclasses import dataclass
from pathlib import Path

import torch

from lhotse_ext import ConfigError, SpeechToSpeechDataset, WhisperExtractor, WhisperExtractorConfig
from lhotse_ext.training import TokenModel, TrainingConfig, read_cuts, script, train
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


def loss(model: TokenModel, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return model(batch["input_ids"], batch["labels"], batch["whisper_features"], batch["whisper_lens"])


@script(Config)
def main(config: Config) -> None:
    """Train on the pairs that prepare.py wrote, alone or under torchrun. Run it again to resume."""
    questions = read_cuts(config.data_dir / "cuts_source.jsonl.gz")
    answers = read_cuts(config.data_dir / "cuts_target.jsonl.gz")
    if config.store_embeddings:
        whisper = None
        first = next((cut for cut in questions if cut.has_custom("whisper")), None)
        if first is None:
            raise ConfigError("The questions have no embeddings. Run prepare.py with store_embeddings=true.")
        whisper_width = first.whisper.shape[1]
    else:
        # "auto" is resolved at first use, by when each rank has taken its own GPU.
        whisper = WhisperExtractor(WhisperExtractorConfig(config.whisper, config.device))
        whisper_width = WhisperExtractor(WhisperExtractorConfig(config.whisper, "cpu")).feature_dim(16000)

    dataset = SpeechToSpeechDataset(
        config.tokenizer,
        layout="after_tokenizer" if config.tokenizer else "orpheus",
        whisper=whisper,
        whisper_width=whisper_width,
        ratio=(config.text_per_turn, config.frames_per_turn),
        max_question_duration=config.max_question_duration,
        max_length=config.max_length,
    )
    sampler = CutPairsSampler(
        questions,
        answers,
        max_source_duration=config.max_source_duration,
        max_target_duration=config.max_target_duration,
        shuffle=True,
        seed=config.seed,
    )
    torch.manual_seed(config.seed)
    model = TokenModel(dataset.layout.vocab_size, config.width, config.layers, prefix_width=whisper_width)
    train(model, loss, dataset, sampler, config)


if __name__ == "__main__":
    main()
