"""What every ``finetune.py`` shares: a pretrained language model, its settings, and a run of transformers' Trainer."""

import json
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from lhotse_ext.datasets.batching import CutDataset
from lhotse_ext.datasets.token_dataset import prepare_for_packing
from lhotse_ext.errors import ConfigError
from lhotse_ext.extras import require
from lhotse_ext.training.config import TrainingConfig
from lhotse_ext.training.memory import trial_step
from lhotse_ext.training.ranks import join_ranks
from lhotse_ext.training.screening import Sampler, open_loaders, with_sampler
from lhotse_ext.training.tuning import Tuning, tuning
from lhotse_samplers import CutPairsSampler, ResumableDataLoader, SingleCutSampler, fit_to_memory

_log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class FinetuningConfig(TrainingConfig):
    """The settings of :func:`finetune`. They include :class:`TrainingConfig`'s, but ``max_steps`` overrides ``epochs``.

    :param data_dir: what ``prepare.py`` wrote.
    :param mixture: the YAML file of a ``Mixture`` to train on.
    :param max_tokens: the most ids in one rank's batch, padding included. ``"auto"`` lets :func:`fit_to_memory`
        find it, by trials that leave the weights and the random state as they were. A resumed run then keeps its
        limit. On a CPU, where the system would kill a process that runs out, the trials estimate what they need.
    :param pack: join a batch's sequences into one row without padding.
    :param tune: what learns of the language model: nothing (``"frozen"``), low-rank additions to its linear layers
        (``"lora"``, which needs the extra ``lora``) or all of it (``"whole"``). The embeddings of new ids always learn.
    :param lora_rank: the rank of those additions.
    """

    data_dir: Path
    mixture: Path | None = None
    max_tokens: int | Literal["auto"] = 2000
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
    new_sampler = partial(_new_sampler, cuts, pack=config.pack, shuffle=True, seed=config.seed)
    new_dev_sampler = partial(_new_sampler, dev_cuts, pack=config.pack)
    checkpoint, limit = last_checkpoint(config.output_dir), config.max_tokens
    if limit == "auto" and checkpoint:
        limit = _saved_limit(Path(checkpoint))
    # The unusable cuts must be known before the search for a limit, and any limit will do for finding them.
    first_limit = FinetuningConfig.max_tokens if limit == "auto" else limit
    validation = None if dev_cuts is None else (dev_dataset or dataset, new_dev_sampler(first_limit))

    with join_ranks(config.device) as ranks:
        loader, dev_loader, _ = open_loaders(
            dataset, new_sampler(first_limit), config, ranks, validation, loaders_count=True
        )
        with tuning(language_model, config.tune, config.lora_rank, new_ids):
            if not any(weight.requires_grad for weight in model.parameters()):
                raise ConfigError("With tune=frozen, this model has no weights to train. Set tune to lora or whole.")
            language_model.config.use_cache = False
            if limit == "auto":
                step = partial(trial_step, model.to(ranks.device).train(), dataset, ranks, config.precision)
                limit = _fitted_limit(loader, new_sampler, step)
                loader = with_sampler(loader, new_sampler(limit))
                dev_loader = None if dev_loader is None else with_sampler(dev_loader, new_dev_sampler(limit))
            trainer = FinetuningTrainer(
                model=model,
                args=_training_arguments(config, dev_loader is not None, arguments),
                processing_class=tokenizer if model is language_model else None,
                train_loader=loader,
                eval_loader=dev_loader,
                keep_weights=config.keep_weights,
            )
            trainer.train(resume_from_checkpoint=checkpoint)
        language_model.config.use_cache = True  # Generation is slow without it.
        trainer.save_result(folder, tokenizer)


def _new_sampler(cuts: Any, limit: Any, **options: Any) -> Sampler:
    if isinstance(cuts, tuple):
        return CutPairsSampler(*cuts, max_target_tokens=limit, **options)
    return SingleCutSampler(cuts, max_tokens=limit, **options)


def _fitted_limit(
    loader: ResumableDataLoader, new_sampler: Callable[[int], Sampler], step: Callable[[Any], None]
) -> int:
    def usable_sampler(limit: float) -> Any:
        return with_sampler(loader, new_sampler(math.ceil(limit))).sampler

    return math.ceil(fit_to_memory(usable_sampler, step).fitted_limit)


def _saved_limit(checkpoint: Path) -> int:
    path = checkpoint / "sampler_state.json"
    try:
        limits = json.loads(path.read_bytes())["limits"]
        limit = limits.get("max_tokens") or limits["max_target_tokens"]
    except (OSError, ValueError, LookupError) as error:
        raise ConfigError(f"Cannot read the run's limit from {path} ({error}). Set max_tokens to a number.") from error
    _log.info(f"The resumed run keeps max_tokens={limit}. To change that, give a number.")
    return limit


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
