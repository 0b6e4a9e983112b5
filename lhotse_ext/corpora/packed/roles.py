"""What is particular to packed corpora in giving columns their roles. The rest is as in any table."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from lhotse_ext.corpora.names import meaning_of
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.tables.columns import Roles, assign_roles
from lhotse_ext.corpora.tables.rows import CorpusTable

AUDIO_ROLES = ("audio", "source_audio", "target_audio")
#: The column that holds each sample's own name, which is its id if no other column gives one.
KEY_COLUMN = "__key__"

_WORDS_FOR_CODES = re.compile(r"snac|codes?|tokens?|audio", re.IGNORECASE)

_log = logging.getLogger(__name__)


def assign_packed_roles(
    table: CorpusTable,
    options: CorpusOptions,
    exists: Callable[[str], bool],
    audio_columns: Sequence[str],
    code_columns: Sequence[str],
) -> Roles:
    """Give the columns their roles.

    :param audio_columns: those that hold audio or codes, whatever they are called.
    :param code_columns: those of them that hold codes.
    """
    names = table.names or []
    others = [name for name in names if name not in (*audio_columns, KEY_COLUMN) and not name.endswith(".path")]
    chosen = dict(options.columns)
    if not any(chosen.get(role) for role in AUDIO_ROLES):
        chosen |= _choose_audio(audio_columns, code_columns, others)
    if not others:
        chosen.setdefault("text", None)
    roles = assign_roles(table, replace(options, columns=chosen), exists)

    key = names.index(KEY_COLUMN)
    ids = [column for column in roles.get("id", []) if column != key]
    if ids and "id" not in chosen and _repeats(table.samples[ids[0]]):
        _log.warning(f"{table.path}: the column {names[ids[0]]!r} repeats itself, so ids come from the audio's names.")
        ids = []
    roles["id"] = [*ids, key]
    audio = [names[column] for role in AUDIO_ROLES for column in roles.get(role, [])[:1]]
    if set(audio) & set(code_columns):  # Codes are never cut into segments.
        roles = {role: columns for role, columns in roles.items() if not role.endswith(("start", "end"))}
    return roles


def role_of(column: str) -> str:
    """The role that a column's name suggests. It is empty if there is none."""
    meaning = meaning_of(column)
    return meaning[0] if meaning else ""


def _choose_audio(audio_columns: Sequence[str], code_columns: Sequence[str], others: list[str]) -> dict[str, str]:
    """The audio columns that their names alone would not pick out."""
    recordings = [column for column in audio_columns if column not in code_columns]
    roles_with_audio = {role_of(column) for column in recordings}
    # "answer_snac" stands in for "answer_audio" if there is no such column.
    stand_ins = {role_of(_WORDS_FOR_CODES.sub("", column) + "audio"): column for column in code_columns}
    stand_ins = {role: column for role, column in stand_ins.items() if role in set(AUDIO_ROLES[1:]) - roles_with_audio}
    candidates = [*recordings, *stand_ins.values()] or list(code_columns)
    other_side_is_in_files = any(role_of(column) in set(AUDIO_ROLES[1:]) - roles_with_audio for column in others)
    if len(candidates) == 1 and not other_side_is_in_files:
        return {"audio": candidates[0]}
    return stand_ins


def _repeats(ids: list[str]) -> bool:
    """Whether a column is no id of clips. In FLEURS, ``id`` is the sentence's, which several speakers read."""
    return len(ids) - len(set(ids)) > max(2, len(ids) // 20)
