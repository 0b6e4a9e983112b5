"""Teaching a pretrained causal language model to speak, with transformers' Trainer."""

from dataclasses import asdict, dataclass
from typing import Literal

from lhotse_ext import OrpheusDataset, TokenLayout, publishable
from lhotse_ext.training import (
    FinetuningConfig,
    all_cuts,
    extend_vocabulary,
    finetune,
    load_language_model,
    read_splits,
    script,
)


@dataclass(kw_only=True)
class Config(FinetuningConfig):
    tokenizer: str
    layout: Literal["orpheus", "after_tokenizer"] | None
    speaker_prefix: bool
    remove_repeated_frames: bool
    field: str
    model: str | None
    max_length: int | None
    mask_prompt: bool


@script(Config)
def main(config: Config) -> None:
    """Fine-tune on the cuts that prepare.py wrote, alone or under torchrun. Run it again to resume."""
    cuts, dev_cuts = read_splits(config.data_dir, None, mixture=config.mixture)
    model, tokenizer = load_language_model(config.model or config.tokenizer, config.seed)
    earlier = getattr(model.config, "speech", None)  # A model that this script has saved keeps its layout.
    dataset = OrpheusDataset(
        tokenizer,
        layout=TokenLayout(**earlier["layout"]) if earlier else config.layout,
        speaker_prefix=config.speaker_prefix,
        mask_prompt=config.mask_prompt,
        remove_repeated_frames=config.remove_repeated_frames,
        max_length=config.max_length,
        field=config.field,
        packed=config.pack,
    )
    layout = dataset.layout_for(all_cuts(cuts))
    new_ids = extend_vocabulary(model, tokenizer, layout.vocab_size)
    # This goes into config.json, where generate.py finds it.
    model.config.speech = {
        "layout": asdict(layout),
        "codec": publishable(dataset.codec).to_dict(),
        "speaker_prefix": config.speaker_prefix,
    }
    # Any setting of TrainingArguments can be added here, such as lr_scheduler_type="cosine".
    finetune(model, tokenizer, dataset, cuts, dev_cuts, config, new_ids=new_ids)


if __name__ == "__main__":
    main()
