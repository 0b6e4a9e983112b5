"""From texts to speech, with a model that finetune.py has saved."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lhotse_ext import (
    ConfigError,
    DataError,
    OrpheusDataset,
    Provenance,
    Speech,
    TokenLayout,
    decoder_for,
    write_speech,
)
from lhotse_ext.corpora.lines import read_lines
from lhotse_ext.faults.transcripts import transcript
from lhotse_ext.training import GenerationConfig, read_cuts, script


@dataclass(kw_only=True)
class Config(GenerationConfig):
    text: str | None = None
    texts: Path | None = None
    output: Path | None
    speaker: str | None
    max_duration: float
    codec_model: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.text is None) == (self.texts is None):
            raise ConfigError("Give either text, or as texts a .txt file with one on each line or a manifest of cuts.")
        if self.texts and not (
            self.texts.is_file() and self.texts.suffix.lower() in (".txt", ".jsonl", ".json", ".gz")
        ):
            raise ConfigError(f"texts must be a .txt file or a manifest of cuts that exists, not {self.texts}.")
        if self.max_duration <= 0:
            raise ConfigError(f"max_duration must be above 0, not {self.max_duration:g}.")


class Request(NamedTuple):
    id: str
    text: str
    speaker: str | None
    language: str | None = None


def read_requests(config: Config, speaker_prefix: bool) -> Iterator[Request]:
    if config.texts is None:
        yield Request("speech", config.text, config.speaker)
    elif config.texts.suffix.lower() == ".txt":
        for number, line in enumerate(read_lines(config.texts), start=1):
            if line.strip():
                yield Request(f"line-{number:05d}", line.strip(), config.speaker)
    else:
        for cut in read_cuts(config.texts):
            try:
                text, first = transcript(cut), cut.supervisions[0]
            except DataError as error:
                raise DataError(f"{config.texts}, cut {cut.id!r}: {error}") from error
            speaker = config.speaker or (first.speaker if speaker_prefix else None)
            if speaker_prefix and not speaker:
                raise ConfigError(f"Cut {cut.id!r} has no speaker, which this model needs. Set speaker.")
            yield Request(cut.id, text, speaker, first.language)


@script(Config, shared=False)
def main(config: Config) -> None:
    """Say one text, as in text="Hello there." output=hello.wav, or many, as in texts=lines.txt output=speech."""
    if not (config.model / "config.json").is_file():
        raise ConfigError(f"There is no model in {config.model}. Run finetune.py, or set model to its output.")
    model = AutoModelForCausalLM.from_pretrained(config.model)
    speech = getattr(model.config, "speech", None)
    if speech is None:
        raise ConfigError(f"{config.model} does not record its token layout and codec. Give what finetune.py saved.")
    layout, tokenizer = TokenLayout(**speech["layout"]), AutoTokenizer.from_pretrained(config.model)
    dataset = OrpheusDataset(tokenizer, layout=layout, speaker_prefix=speech["speaker_prefix"])
    codec = decoder_for(Provenance(speech["codec"]), config.codec_model, config.device)
    model.to(codec.device)
    most_ids = math.ceil(config.max_duration / codec.frame_shift) * layout.slots + 1
    # A batch runs until its longest clip ends, so texts of like length go together.
    requests = sorted(read_requests(config, dataset.speaker_prefix), key=lambda each: -len(each.text))

    def clips() -> Iterator[Speech]:
        torch.manual_seed(config.seed)
        for start in range(0, len(requests), config.batch_size):
            batch = requests[start : start + config.batch_size]
            _, texts, speakers, _ = zip(*batch, strict=True)
            inputs = dataset.generation_inputs(texts, speakers, codec.device)
            rows = model.generate(**inputs, **config.sampling(), max_new_tokens=most_ids, use_cache=True)
            for request, ids in zip(batch, rows, strict=True):
                if layout.end_of_speech not in ids:
                    print(f"{request.id} breaks off, unfinished after max_duration={config.max_duration:g} seconds.")
                audio = codec.decode(layout.ids_to_codes(ids, drop_unfinished=True))
                details = {"speaker": request.speaker, "language": request.language}
                yield Speech(request.id, audio, codec.sampling_rate, request.text, details)

    output = config.output or Path("speech" if config.texts else "speech.wav")
    print(f"Wrote {write_speech(output, clips(), overwrite=config.overwrite):,} clip(s) to {output}.")


if __name__ == "__main__":
    main()
