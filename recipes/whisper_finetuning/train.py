from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from lhotse_ext import WhisperFinetuningDataset
from lhotse_ext.datasets.batching import IGNORED
from lhotse_ext.extras import require
from lhotse_ext.training import TrainingConfig, read_splits, script, train, tuning
from lhotse_ext.transcription import error_rates
from lhotse_samplers import SingleCutSampler


@dataclass(kw_only=True)
class Config(TrainingConfig):
    data_dir: Path
    part: str | None = None
    mixture: Path | None = None
    model: str = "openai/whisper-tiny"
    language: str | None = None
    task: Literal["transcribe", "translate"] = "transcribe"
    leading_space: bool = True
    max_cuts: int = 4
    freeze_encoder: bool = False
    tune: Literal["lora", "whole"] = "whole"
    lora_rank: int = 16


def loss(model: torch.nn.Module, batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = (batch["labels"] != IGNORED).sum()
    return model(**batch, use_cache=False).loss * tokens, tokens


def word_errors(tokenizer: Any, model: Any, batch: dict) -> tuple[int, int]:
    """Decode greedily, in each clip's own language and task, and count as `lhotse-ext score` does."""
    from transformers import GenerationMixin

    labels = batch["labels"].masked_fill(batch["labels"] == IGNORED, tokenizer.eos_token_id)
    # A label begins with its language, its task and no-timestamps; for an English-only model, with the last alone.
    prompt_length = labels[0].tolist().index(tokenizer.convert_tokens_to_ids("<|notimestamps|>")) + 1
    prompts = torch.nn.functional.pad(labels[:, :prompt_length], (1, 0), value=model.config.decoder_start_token_id)
    # Whisper's own generate() builds the prompts itself, and is made for long recordings.
    heard = GenerationMixin.generate(
        model,
        batch["input_features"],
        attention_mask=torch.ones_like(batch["input_features"][:, 0]),
        decoder_input_ids=prompts,
        max_length=model.config.max_target_positions,
    )
    tags = [tokenizer.convert_ids_to_tokens(row) for row in prompts.tolist()]
    languages = [row[1].strip("<|>") if "<|transcribe|>" in row else "en" for row in tags]
    texts = (
        tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for ids in (labels, heard)
    )
    counts = error_rates(*texts, languages)
    return counts.word_errors, counts.words


@script(Config)
def main(config: Config) -> None:
    """Fine-tune Whisper, and save it in transformers' format: the best checkpoint, or without validation the last."""
    transformers = require("transformers", "train", "Fine-tuning Whisper")
    model_folder = config.model_folder()
    cuts, dev_cuts = read_splits(config.data_dir, config.part, mixture=config.mixture)
    dataset = WhisperFinetuningDataset(config.model, config.language, config.task, leading_space=config.leading_space)
    # Every clip costs the encoder 30 s, so batches are bounded by their number of clips.
    sampler = SingleCutSampler(cuts, max_cuts=config.max_cuts, shuffle=True, group_by_length=False, seed=config.seed)
    validation = None if dev_cuts is None else (dataset, SingleCutSampler(dev_cuts, max_cuts=config.max_cuts))

    processor = transformers.WhisperProcessor.from_pretrained(config.model)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(config.model).float()
    model.get_encoder().embed_positions.requires_grad_(False)  # Fixed sinusoids, which loading makes trainable.
    if config.freeze_encoder:
        model.freeze_encoder()
    errors = partial(word_errors, processor.tokenizer)
    torch.manual_seed(config.seed)
    with tuning(model, config.tune, config.lora_rank):
        train(model, loss, dataset, sampler, config, validation=validation, word_errors=errors)

    if sampler.rank == 0:
        model.save_pretrained(model_folder)
        processor.save_pretrained(model_folder)


if __name__ == "__main__":
    main()
