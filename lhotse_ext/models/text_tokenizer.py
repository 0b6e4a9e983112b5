"""A language model's tokenizer, from the hub, a folder or an object, that never adds or drops a token."""

import os
from pathlib import Path
from typing import Any

from lhotse_ext.errors import ConfigError
from lhotse_ext.models.sources import ModelSource

_REMEDY = (
    "Pass a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct, a tokenizer.json or a folder that has one."
)


class TextTokenizer:
    """
    :param source: a hub name, a ``tokenizer.json`` or its folder, or a tokenizer of ``tokenizers`` or
        ``transformers``, which is copied.
    :ivar vocab_size: one more than the highest id.
    """

    def __init__(self, source: Any) -> None:
        from tokenizers import Tokenizer

        if isinstance(source, str | os.PathLike):
            self.name = os.fspath(source)
            content = _find(self.name).read_bytes()
        elif isinstance(backend := getattr(source, "backend_tokenizer", source), Tokenizer):
            self.name = getattr(source, "name_or_path", "") or type(source).__name__
            content = backend.to_str().encode()
        else:
            raise ConfigError(
                f"{source!r:.80} is not a tokenizer that gives its tokens' positions. {_REMEDY}"
            )
        try:
            self._tokenizer = Tokenizer.from_buffer(content)
        except ValueError as error:
            raise ConfigError(f"Cannot load the tokenizer {self.name!r} ({error}). {_REMEDY}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vocab_size: int = max(self._tokenizer.get_vocab().values()) + 1

    def encode(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of ``text``, and for each the position in ``text`` at which its token ends."""
        # A transcript that spells a special token is still text. Pickling forgets this setting.
        self._tokenizer.encode_special_tokens = True
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, [end for _, end in encoding.offsets]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)


def _find(name: str) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    source = ModelSource(name, _REMEDY)
    if (found := source.find("tokenizer.json")) is None:
        raise source.error("it has no tokenizer.json")
    return found
