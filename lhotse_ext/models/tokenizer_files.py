"""Loading a text tokenizer, without transformers where the model has a ``tokenizer.json``."""

from typing import NamedTuple

from tokenizers import Tokenizer

from lhotse_ext.errors import ConfigError
from lhotse_ext.extras import require
from lhotse_ext.files import user_path
from lhotse_ext.models.sources import ModelSource

_REMEDY = "Pass a hub name, a folder with the tokenizer's files, or a tokenizer.json."


class LoadedTokenizer(NamedTuple):
    #: Neither truncates nor pads, whatever its file says.
    tokenizer: Tokenizer
    #: The id of its end-of-text token, if it has one.
    end: int | None


def load_tokenizer(name: str) -> LoadedTokenizer:
    """:param name: a hub name, a folder, or a file of the ``tokenizers`` library."""
    path = user_path(name)
    source = ModelSource(str(path.parent) if path.is_file() else name, _REMEDY)
    file = path if path.is_file() else source.find("tokenizer.json")
    if file is None and source.find("vocab.json") is None:
        raise source.lacks("neither tokenizer.json nor vocab.json")
    if file is None:
        transformers = require("transformers", "train", f"Reading {name!r}, which has no tokenizer.json,")
    try:
        if file is None:
            converted = transformers.AutoTokenizer.from_pretrained(source.location)
            tokenizer, end = converted.backend_tokenizer, converted.eos_token
        else:
            tokenizer = Tokenizer.from_file(str(file))
            end = (source.json("tokenizer_config.json") or {}).get("eos_token") or "<|endoftext|>"
    except Exception as error:  # tokenizers raises nothing more specific.
        raise ConfigError(f"Cannot read the tokenizer {name!r} ({error}). {_REMEDY}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return LoadedTokenizer(tokenizer, tokenizer.token_to_id(end["content"] if isinstance(end, dict) else str(end)))
