from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from lhotse_ext import (
    ConfigError,
    CorpusOptions,
    MimiExtractor,
    MimiExtractorConfig,
    S3Extractor,
    S3ExtractorConfig,
    SnacExtractor,
    SnacExtractorConfig,
    SpeakerExtractor,
    SpeakerExtractorConfig,
    extract,
)
from lhotse_ext.models.s3_untrained import write_untrained_chatterbox
from lhotse_ext.training import prepare_parts, script


@dataclass(kw_only=True)
class Config:
    corpus: str
    corpus_options: CorpusOptions | None = None
    data_dir: Path
    codec: str = "s3"
    chatterbox: str = "ResembleAI/chatterbox"
    untrained: bool = False
    prompt_duration: float = 3.0
    snac: str = "hubertsiuzdak/snac_24khz"
    mimi: str = "kyutai/mimi"
    device: str = "auto"
    num_jobs: int = 1
    overwrite: bool = False


@script(Config)
def main(config: Config) -> None:
    """Give each clip of the corpus its speech tokens, prompt tokens and speaker embedding."""
    parts = prepare_parts(
        config.corpus, config.data_dir / "manifests", options=config.corpus_options, overwrite=config.overwrite
    )
    model, device = config.chatterbox, config.device
    if config.untrained:
        print("UNTRAINED weights: the tokens and embeddings have the right form, but mean nothing.")
        model = str(write_untrained_chatterbox(config.data_dir.resolve() / "untrained"))

    extractors = {"speaker": SpeakerExtractor(SpeakerExtractorConfig(model, device))}
    if config.codec == "s3":
        extractors["s3"] = S3Extractor(S3ExtractorConfig(model, device))
        extractors["s3_prompt"] = S3Extractor(S3ExtractorConfig(model, device, config.prompt_duration))
    elif any(cut.has_custom(config.codec) for cuts in parts.values() for cut in islice(cuts, 1)):
        print(f"The corpus has codes in the field {config.codec!r}, which are used as they are.")
    elif config.codec == "snac":
        extractors["snac"] = SnacExtractor(SnacExtractorConfig(config.snac, device))
    elif config.codec == "mimi":
        extractors["mimi"] = MimiExtractor(MimiExtractorConfig(config.mimi, device))
    else:
        raise ConfigError(
            f"The corpus has no field {config.codec!r}, and this script computes only s3, snac and mimi. "
            "Run `lhotse-ext extract` with that codec, and give its output as the corpus."
        )
    extract(parts, extractors, config.data_dir, num_jobs=config.num_jobs, overwrite=config.overwrite)


if __name__ == "__main__":
    main()
