"""Teaching a pretrained language model to answer questions about what it hears, with transformers' Trainer."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lhotse.dataset import CutMix, PerturbSpeed

from lhotse_ext import ConfigError, SpeechChatDataset, WhisperExtractor, WhisperExtractorConfig
from lhotse_ext.training import (
    FinetuningConfig,
    SpeechLanguageModel,
    all_cuts,
    finetune,
    load_language_model,
    read_cuts,
    read_splits,
    script,
)


@dataclass(kw_only=True)
class Config(FinetuningConfig):
    model: str
    whisper: str
    store_embeddings: bool
    stack: int
    system: str | None
    instruction: str | None
    max_length: int | None
    speed_change: float
    noise: Path | None


def augmentations(config: Config) -> list:
    """Any other of Lhotse's cut transforms can be added here."""
    if not 0 <= config.speed_change < 1:
        raise ConfigError(f"speed_change must be at least 0 and below 1, not {config.speed_change:g}.")
    transforms = []
    if config.speed_change:
        transforms.append(PerturbSpeed([1 - config.speed_change, 1 + config.speed_change], p=2 / 3))
    if config.noise:
        transforms.append(CutMix(read_cuts(config.noise).to_eager(), snr=(10, 20), p=0.5, random_mix_offset=True))
    return transforms


@script(Config)
def main(config: Config) -> None:
    """Fine-tune on the cuts that prepare.py wrote, alone or under torchrun. Run it again to resume."""
    cuts, dev_cuts = read_splits(config.data_dir, None, mixture=config.mixture)
    language_model, tokenizer = load_language_model(config.model, config.seed)
    whisper = WhisperExtractor(WhisperExtractorConfig(config.whisper, config.device))
    new_dataset = partial(
        SpeechChatDataset,
        tokenizer,
        config.stack,
        whisper=None if config.store_embeddings else whisper,
        system=config.system,
        instruction=config.instruction,
        max_length=config.max_length,
        packed=config.pack,
    )
    dataset, plain = new_dataset(cut_transforms=augmentations(config), seed=config.seed), new_dataset()
    model = SpeechLanguageModel(language_model, *dataset.hearing.encoder_of(all_cuts(cuts)), config.stack)
    model.continue_projector(config.model)
    # This goes into config.json, where generate.py finds it.
    model.config.speech_chat = {"system": config.system, "instruction": config.instruction}
    # Any setting of TrainingArguments can be added here, such as lr_scheduler_type="cosine".
    finetune(model, tokenizer, dataset, cuts, dev_cuts, config, language_model=language_model, dev_dataset=plain)


if __name__ == "__main__":
    main()
