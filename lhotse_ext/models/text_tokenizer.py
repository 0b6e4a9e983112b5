"""A language model's tokenizer, from the hub, a folder or an object, that never adds or drops a token."""

import os
from typing import Any

from lhotse_ext.errors import ConfigError


class TextTokenizer:
    """
    :param source: a hub name, a ``tokenizer.json`` or its folder, or a tokenizer of ``tokenizers`` or
        ``transformers``, which is copied.
    :ivar vocab_size: one more than the highest id.
    """

    def __init__(self, source: Any) -> None:
        from tokenizers import Tokenizer

        from lhotse_ext.models.tokenizer_files import load_tokenizer

        if isinstance(source, str | os.PathLike):
            self.name = os.fspath(source)
            self._tokenizer = load_tokenizer(self.name).tokenizer
        elif isinstance(backend := getattr(source, "backend_tokenizer", source), Tokenizer):
            self.name = getattr(source, "name_or_path", "") or type(source).__name__
            self._tokenizer = Tokenizer.from_str(backend.to_str())
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
        else:
            raise ConfigError(
                f"{source!r:.80} is not a tokenizer that gives its tokens' positions. Pass a hub name, a "
                "tokenizer.json or its folder, or a fast tokenizer of transformers."
            )
        self.vocab_size: int = max(self._tokenizer.get_vocab().values()) + 1

    def encode(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of ``text``, and for each the position in ``text`` at which its token ends."""
        # A transcript that spells a special token is still text. Pickling forgets this setting.
        self._tokenizer.encode_special_tokens = True
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, [end for _, end in encoding.offsets]

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)
