"""Teaching a pretrained language model to answer speech with text and speech, with transformers' Trainer."""

from dataclasses import asdict, dataclass

from lhotse_ext import SpeechToSpeechDataset, TokenLayout, WhisperExtractor, WhisperExtractorConfig, publishable
from lhotse_ext.training import (
    FinetuningConfig,
    SpeechLanguageModel,
    all_cuts,
    extend_vocabulary,
    finetune,
    load_language_model,
    read_pair_splits,
    script,
)


@dataclass(kw_only=True)
class Config(FinetuningConfig):
    tokenizer: str
    model: str | None
    field: str
    stack: int
    whisper: str
    store_embeddings: bool
    max_question_duration: float | None
    max_length: int | None
    text_per_turn: int
    frames_per_turn: int


@script(Config)
def main(config: Config) -> None:
    """Fine-tune on the pairs that prepare.py wrote, alone or under torchrun. Run it again to resume."""
    pairs, dev_pairs = read_pair_splits(config.data_dir, mixture=config.mixture)
    name = config.model or config.tokenizer
    language_model, tokenizer = load_language_model(name, config.seed)
    earlier = getattr(language_model.config, "spoken_answers", None)  # What this script has saved keeps its layout.
    whisper = WhisperExtractor(WhisperExtractorConfig(config.whisper, config.device))
    dataset = SpeechToSpeechDataset(
        tokenizer,
        layout=TokenLayout(**earlier["layout"]) if earlier else "after_tokenizer",
        field=config.field,
        stack=config.stack,
        whisper=None if config.store_embeddings else whisper,
        ratio=(config.text_per_turn, config.frames_per_turn),
        max_question_duration=config.max_question_duration,
        max_length=config.max_length,
        packed=config.pack,
    )
    layout = dataset.layout_for(all_cuts(pairs[-1], side=1))
    new_ids = extend_vocabulary(language_model, tokenizer, layout.vocab_size)
    model = SpeechLanguageModel(language_model, *dataset.hearing.encoder_of(all_cuts(pairs[0])), config.stack)
    model.continue_projector(name)
    # This goes into config.json, where generate.py finds it.
    model.config.spoken_answers = {"layout": asdict(layout), "codec": publishable(dataset.codec).to_dict()}
    # Any setting of TrainingArguments can be added here, such as lr_scheduler_type="cosine".
    finetune(model, tokenizer, dataset, pairs, dev_pairs, config, language_model=language_model, new_ids=new_ids)


if __name__ == "__main__":
    main()
