"""What every ``finetune.py`` shares: a pretrained language model, its settings, and a run of transformers' Trainer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lhotse_ext.datasets.batching import CutDataset
from lhotse_ext.datasets.token_dataset import prepare_for_packing
from lhotse_ext.errors import ConfigError
from lhotse_ext.extras import require
from lhotse_ext.files import writing_in
from lhotse_ext.training.config import TrainingConfig
from lhotse_ext.training.screening import Sampler, checked_loaders
from lhotse_ext.training.tuning import Tuning, tuning
from lhotse_samplers import CutPairsSampler, SingleCutSampler


@dataclass(kw_only=True)
class FinetuningConfig(TrainingConfig):
    """The settings of :func:`finetune`. They include :class:`TrainingConfig`'s, but ``max_steps`` overrides ``epochs``.

    :param data_dir: what ``prepare.py`` wrote.
    :param mixture: the YAML file of a ``Mixture`` to train on.
    :param max_tokens: the most ids in one rank's batch, padding included.
    :param pack: join a batch's sequences into one row without padding.
    :param tune: what learns of the language model: nothing (``"frozen"``), low-rank additions to its linear layers
        (``"lora"``, which needs the extra ``lora``) or all of it (``"whole"``). The embeddings of new ids always learn.
    :param lora_rank: the rank of those additions.
    """

    data_dir: Path
    mixture: Path | None = None
    max_tokens: int = 2000
    pack: bool = False
    tune: Tuning = "whole"
    lora_rank: int = 16


def load_language_model(name: str, seed: int = 0) -> tuple[Any, Any]:
    """A causal model of transformers, in float32, and its tokenizer.

    :param name: a hub name or a folder.
    :param seed: torch is seeded with it, so that whatever is added to the model starts alike in every run.
    """
    transformers = require("transformers", "huggingface", "Fine-tuning a language model")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"Cannot load {name!r} as a causal language model ({cause}). Set model to one.") from error
    torch.manual_seed(seed)
    return model, tokenizer


def extend_vocabulary(model: Any, tokenizer: Any, size: int) -> range:
    """Give a model and its tokenizer ``size`` ids, and return the new ones. Orpheus's own model needs none."""
    new_ids = range(len(tokenizer), size)
    tokenizer.add_tokens([f"<|speech_{number}|>" for number in new_ids], special_tokens=True)
    if model.get_input_embeddings().num_embeddings < size:
        # By default every new vector would be the old ones' mean, and the codes would start out alike.
        model.resize_token_embeddings(size, mean_resizing=False)
    return new_ids


def finetune(
    model: Any,
    tokenizer: Any,
    dataset: CutDataset,
    cuts: Any,
    dev_cuts: Any,
    config: FinetuningConfig,
    *,
    language_model: Any = None,
    new_ids: range = range(0),
    dev_dataset: CutDataset | None = None,
    **arguments: Any,
) -> None:
    """Train ``model`` with transformers' ``Trainer``, alone or on several ranks, and save it in ``output_dir/model``.

    Unusable cuts are dealt with as in :func:`train`. The run keeps two checkpoints, which hold no frozen weights, and
    resumes from the later one. LoRA is merged before the model is saved.

    :param model: ``model(**batch).loss`` is the mean over the batch's ``labels``, and ``save_pretrained`` saves it.
    :param tokenizer: is saved with the model.
    :param cuts: as :func:`read_splits` or :func:`read_pair_splits` gives them. Batches are bounded by ``num_tokens``,
        and for pairs by that of the targets.
    :param dev_cuts: those whose loss is measured at each checkpoint, or None.
    :param language_model: the part of ``model`` that ``config.tune`` is about. By default all of it.
    :param new_ids: what :func:`extend_vocabulary` has returned.
    :param dev_dataset: the dataset for ``dev_cuts``, if that is another, such as one without augmentations.
    :param arguments: any further ``TrainingArguments``, such as ``lr_scheduler_type``.
    """
    require("accelerate", "huggingface", "Fine-tuning a language model")
    from lhotse_ext.training.trainer import FinetuningTrainer
    from lhotse_samplers.trainers.huggingface import last_checkpoint

    folder = config.model_folder()
    language_model = model if language_model is None else language_model
    if config.pack:
        prepare_for_packing(language_model)
    sampler = _new_sampler(cuts, config.max_tokens, pack=config.pack, shuffle=True, seed=config.seed)
    validation = None
    if dev_cuts is not None:
        validation = (dev_dataset or dataset, _new_sampler(dev_cuts, config.max_tokens, pack=config.pack))

    with checked_loaders(dataset, sampler, config, validation=validation) as (loader, dev_loader):
        with tuning(language_model, config.tune, config.lora_rank, new_ids):
            if not any(weight.requires_grad for weight in model.parameters()):
                raise ConfigError("With tune=frozen, this model has no weights to train. Set tune to lora or whole.")
            trainer = FinetuningTrainer(
                model=model,
                args=_training_arguments(config, dev_loader is not None, arguments),
                processing_class=tokenizer if model is language_model else None,
                train_loader=loader,
                eval_loader=dev_loader,
                keep_weights=config.keep_weights,
            )
            trainer.train(resume_from_checkpoint=last_checkpoint(config.output_dir))
        language_model.config.use_cache = True  # Trainer turns it off, and generation is slow without it.
        if trainer.is_world_process_zero():
            with writing_in(folder):
                model.save_pretrained(folder)
                tokenizer.save_pretrained(folder)
        trainer.accelerator.wait_for_everyone()


def _new_sampler(cuts: Any, limit: int, **options: Any) -> Sampler:
    if isinstance(cuts, tuple):
        return CutPairsSampler(*cuts, max_target_tokens=limit, **options)
    return SingleCutSampler(cuts, max_tokens=limit, **options)


def _training_arguments(config: FinetuningConfig, validate: bool, others: dict[str, Any]) -> Any:
    from transformers import TrainingArguments

    ours: dict[str, Any] = {
        "output_dir": str(config.output_dir),
        "num_train_epochs": config.epochs,
        "max_steps": config.max_steps or -1,
        "learning_rate": config.learning_rate,
        "lr_scheduler_type": "inverse_sqrt" if config.warmup_steps else "constant",
        "warmup_steps": config.warmup_steps,
        "weight_decay": config.weight_decay,
        "max_grad_norm": config.max_grad_norm,
        "gradient_accumulation_steps": config.gradient_accumulation_steps,
        "bf16": config.precision == "bfloat16",
        "save_steps": config.checkpoint_every,
        "save_total_limit": 2,
        "logging_steps": config.log_every,
        "eval_strategy": "steps" if validate else "no",
        "eval_steps": config.checkpoint_every,
        "label_names": ["labels"],
        "use_cpu": config.device == "cpu" or not torch.cuda.is_available(),
        "seed": config.seed,
    }
    return TrainingArguments(**ours | others)
