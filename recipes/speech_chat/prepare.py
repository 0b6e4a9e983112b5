"""From a corpus of conversations about recordings to the manifests that finetune.py reads."""

from dataclasses import dataclass
from pathlib import Path

from lhotse_ext import ConfigError, CorpusOptions, SpeechChatDataset, WhisperExtractor, WhisperExtractorConfig, extract
from lhotse_ext.training import prepare_splits, script, write_parts


@dataclass(kw_only=True)
class Config:
    data_dir: Path
    model: str
    whisper: str
    store_embeddings: bool
    stack: int
    system: str | None
    instruction: str | None
    corpus: str
    corpus_options: CorpusOptions | None = None
    part: str | None
    overwrite: bool = False


@script(Config)
def main(config: Config) -> None:
    """Give each recording its Whisper embeddings, and each conversation its length."""
    folder = config.data_dir
    dataset = SpeechChatDataset(config.model, config.stack, system=config.system, instruction=config.instruction)
    parts = prepare_splits(
        config.corpus, folder / "prepared", config.part, options=config.corpus_options, overwrite=config.overwrite
    )
    if not any(dataset.with_num_tokens(cut).num_tokens for cut in parts[""]):
        raise ConfigError(
            f"{config.corpus} has no conversation that the model's chat template takes. For transcripts to be the "
            'answers, set instruction, as in instruction="Transcribe this."'
        )
    if config.store_embeddings:
        whisper = WhisperExtractor(WhisperExtractorConfig(config.whisper))
        parts = extract(parts, {"whisper": whisper}, folder / "extracted")
    write_parts(
        folder, {name: cuts.map(dataset.with_num_tokens) for name, cuts in parts.items()}, overwrite=config.overwrite
    )
    print(f"The cuts are ready in {folder}.")


if __name__ == "__main__":
    main()
