"""From a corpus of question/answer pairs to the two manifests that train.py reads."""

from dataclasses import dataclass
from pathlib import Path

from lhotse_ext import (
    DataError,
    SnacExtractor,
    SnacExtractorConfig,
    SpeechToSpeechDataset,
    WhisperExtractor,
    WhisperExtractorConfig,
    align,
    extract,
)
from lhotse_ext.training import prepare_parts, script, write_cuts


@dataclass(kw_only=True)
class Config:
    data_dir: Path
    tokenizer: str
    whisper: str
    store_embeddings: bool
    corpus: Path
    snac: str
    aligner: str | None


@script(Config)
def main(config: Config) -> None:
    """Give the questions Whisper embeddings, and the answers SNAC codes, word times and text tokens."""
    folder = config.data_dir
    dataset = SpeechToSpeechDataset(config.tokenizer, layout="after_tokenizer")
    prepared = prepare_parts(config.corpus, folder / "prepared")
    parts = {name.removeprefix("train_"): cuts for name, cuts in prepared.items()}
    if not {"source", "target"} <= parts.keys():
        raise DataError(f"{config.corpus} has no pairs. It needs the columns question_audio and answer_audio.")

    questions, answers = parts["source"], parts["target"]
    answers = extract(answers, {"snac": SnacExtractor(SnacExtractorConfig(config.snac))}, folder / "answers")
    if config.store_embeddings:
        whisper = WhisperExtractor(WhisperExtractorConfig(config.whisper))
        questions = extract(questions, {"whisper": whisper}, folder / "questions")
    if config.aligner:
        answers = align(answers, folder / "aligned.jsonl.gz", config.aligner, cache=folder / ".words").cuts
    answers = answers.map(dataset.with_text_tokens)

    whole = set(questions.ids) & set(answers.ids)  # Extraction may have rejected one side of a pair.
    write_cuts(folder / "cuts_source.jsonl.gz", questions.filter(lambda cut: cut.id in whole))
    write_cuts(folder / "cuts_target.jsonl.gz", answers.filter(lambda cut: cut.id in whole))
    print(f"{len(whole):,} pairs are ready in {folder}.")


if __name__ == "__main__":
    main()
