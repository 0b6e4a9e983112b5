"""From a corpus of transcribed speech to the manifest that train.py reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lhotse_ext import ConfigError, OrpheusDataset, SnacExtractor, SnacExtractorConfig, extract
from lhotse_ext.training import prepare_parts, script, write_cuts


@dataclass(kw_only=True)
class Config:
    data_dir: Path
    tokenizer: str
    layout: Literal["orpheus", "after_tokenizer"]
    speaker_prefix: bool
    remove_repeated_frames: bool
    corpus: Path
    part: str | None
    snac: str


@script(Config)
def main(config: Config) -> None:
    """Give each clip its SNAC codes and the length of its sequence."""
    folder = config.data_dir
    dataset = OrpheusDataset(
        config.tokenizer,
        layout=config.layout,
        speaker_prefix=config.speaker_prefix,
        remove_repeated_frames=config.remove_repeated_frames,
    )
    parts = prepare_parts(config.corpus, folder / "prepared")
    if (cuts := parts.get(config.part or "")) is None:
        names = ", ".join(name or "null" for name in parts)
        raise ConfigError(f"Set part to one that {config.corpus} has: {names}.")

    cuts = extract(cuts, {"snac": SnacExtractor(SnacExtractorConfig(config.snac))}, folder / "extracted")
    write_cuts(folder / "cuts.jsonl.gz", cuts.map(dataset.with_num_tokens))
    print(f"The cuts are ready in {folder}.")


if __name__ == "__main__":
    main()
