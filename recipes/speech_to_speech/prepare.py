"""From a corpus of question/answer pairs to the manifests that finetune.py and train.py read."""

from dataclasses import dataclass
from pathlib import Path

from lhotse import CutSet

from lhotse_ext import (
    ConfigError,
    CorpusOptions,
    MimiExtractor,
    MimiExtractorConfig,
    SnacExtractor,
    SnacExtractorConfig,
    SpeechToSpeechDataset,
    WhisperExtractor,
    WhisperExtractorConfig,
    align,
    extract,
)
from lhotse_ext.training import prepare_splits, script, write_parts


@dataclass(kw_only=True)
class Config:
    data_dir: Path
    tokenizer: str
    whisper: str
    store_embeddings: bool
    corpus: str
    corpus_options: CorpusOptions | None = None
    snac: str
    field: str = "snac"
    mimi: str = "kyutai/mimi"
    stack: int = 4
    aligner: str | None
    part: str | None = None
    overwrite: bool = False


def with_codes_and_words(answers: CutSet, config: Config, prefix: str) -> CutSet:
    first, folder = next(iter(answers)), config.data_dir
    if not first.has_recording:  # As in VoiceAssistant-400K, the corpus has brought the codes alone.
        print("The answers have no audio, so they keep their codes and will be interleaved by ratio.")
        return answers
    codecs = {
        "snac": SnacExtractor(SnacExtractorConfig(config.snac)),
        "mimi": MimiExtractor(MimiExtractorConfig(config.mimi)),
    }
    if not first.has_custom(config.field):
        if config.field not in codecs:
            raise ConfigError(
                f"The answers have no field {config.field!r}, and this script computes only {' and '.join(codecs)}. "
                "Run `lhotse-ext extract` with that codec, and give its output as the corpus."
            )
        answers = extract(answers, {config.field: codecs[config.field]}, folder / f"{prefix}answers")
    if config.aligner:
        answers = align(answers, folder / f"{prefix}aligned.jsonl.gz", config.aligner, cache=folder / ".words").cuts
    return answers


@script(Config)
def main(config: Config) -> None:
    """Give the questions Whisper embeddings, and the answers codes, word times, text tokens and lengths."""
    folder = config.data_dir
    dataset = SpeechToSpeechDataset(config.tokenizer, layout="after_tokenizer", field=config.field, stack=config.stack)
    parts = prepare_splits(
        config.corpus,
        folder / "prepared",
        config.part,
        pairs=True,
        options=config.corpus_options,
        overwrite=config.overwrite,
    )
    for prefix in ["", "dev_"] if "dev_source" in parts else [""]:
        questions = parts[f"{prefix}source"]
        answers = with_codes_and_words(parts[f"{prefix}target"], config, prefix).map(dataset.with_text_tokens)
        if config.store_embeddings:
            whisper = WhisperExtractor(WhisperExtractorConfig(config.whisper))
            questions = extract(questions, {"whisper": whisper}, folder / f"{prefix}questions")

        whole = set(questions.ids) & set(answers.ids)  # Extraction may have rejected one side of a pair.
        questions, answers = (side.filter(lambda cut, ids=whole: cut.id in ids) for side in (questions, answers))
        parts[f"{prefix}source"] = questions
        parts[f"{prefix}target"] = map(dataset.with_num_tokens, answers, questions)
        print(f"{len(whole):,} pairs are ready to {'validate' if prefix else 'train'} on.")
    write_parts(folder, parts, overwrite=config.overwrite)


if __name__ == "__main__":
    main()
