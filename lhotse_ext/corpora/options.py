"""Settings that override what is inferred from a corpus."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lhotse_ext.config import check_keys
from lhotse_ext.corpora.names import ROLES
from lhotse_ext.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    """How to read a corpus. Whatever is left unset is inferred.

    :param columns: the column for a role, by name or by number from 1, as in ``{"text": 3}``. None leaves the
        role empty. The roles are ``id``, ``split``, ``instruction``, ``answer``, ``messages``, ``audio``, ``text``,
        ``speaker``, ``language``, ``gender``, ``start``, ``end`` and ``duration``. In a table of pairs all but the
        first five take the prefix ``source_`` or ``target_``.
    :param audio_dir: the folder that a table's or recording manifest's audio paths start from.
    :param encoding: the text encoding of tables and transcripts, such as ``"cp1251"``.
    :param delimiter: the character between a table's fields.
    :param header: whether the table has a row of column names.
    :param quoting: whether double quotes enclose fields, as in CSV, or are ordinary text, as in LJSpeech.
    :param sheet: the sheet to read, in a workbook that has several.
    :param time_unit: ``"ms"`` or ``"samples"``, if a table's times are not in seconds and their names do not say so.
    :param split_by_folder: whether to make a part for each folder of audio. By default, folders that are named after
        splits make parts, as ``data/train`` and ``data/test`` do.
    :param run_commands: run the shell commands in a Kaldi folder's ``wav.scp`` to read their headers. Loading
        the cuts needs :func:`allow_commands`.
    :param subset: the config of a Hugging Face dataset that has several.
    """

    columns: Mapping[str, str | int | None] = field(default_factory=dict)
    audio_dir: str | Path | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    quoting: bool | None = None
    sheet: str | None = None
    time_unit: str | None = None
    split_by_folder: bool | None = None
    run_commands: bool = False
    subset: str | None = None

    def __post_init__(self) -> None:
        check_keys(self.columns, ROLES, "--column")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ConfigError(f"--delimiter must be one character, such as '|', but is {self.delimiter!r}.")
        if self.time_unit not in (None, "s", "ms", "samples"):
            raise ConfigError(f"--time-unit must be s, ms or samples, but is {self.time_unit!r}.")
        if self.audio_dir is not None and not Path(self.audio_dir).is_dir():
            raise ConfigError(f"--audio-dir {self.audio_dir} is not a folder.")
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except (LookupError, UnicodeError):
                raise ConfigError(
                    f"--encoding {self.encoding!r} is unknown. Use a name such as utf-8, cp1252 or gb18030."
                ) from None
