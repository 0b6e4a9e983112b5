"""What every layout's reader yields: plain records, which say where a clip's audio is and what is known about it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lhotse_ext.audio.files import Header
from lhotse_ext.corpora.lines import is_undecoded, tidy
from lhotse_ext.corpora.names import CHAT_ROLES, CLIP_ROLES, ROLES, has_audio_suffix, meaning_of
from lhotse_ext.corpora.tables.conversations import ChatColumns
from lhotse_ext.errors import DataError
from lhotse_ext.store.parts import SIDES

MAX_COLUMNS = 1000
MAX_NESTING = 32

#: A cut as a line of a manifest holds it. Building a ``Cut`` and dumping it would take ten times as long.
CutRow = dict[str, Any]


@dataclass(slots=True)
class Audio:
    """A recording that a reader has found, or has looked for."""

    #: The file's absolute path. It is empty if the file is missing, and for a cut that has no audio.
    path: str
    #: The recording's id. If it is empty, the recording is named after its cut.
    id: str = ""
    #: The audio's header, if the reader knows it. Otherwise it is read from ``path``.
    header: Header | None = None
    #: How Lhotse is to open ``path``: as a ``file``, a ``url`` or a ``command``.
    source_type: str = "file"
    #: JSON values for ``cut.custom``.
    custom: dict[str, Any] = field(default_factory=dict)
    #: Why it cannot be used, with the remedy.
    problem: str | None = None
    #: The seconds of a cut that has no audio.
    duration: float | None = None
    #: Whether it is usually a finished clip, whose times say where it lay in a longer recording.
    already_cut: bool = False
    #: The decoded copy that the cut names, if Lhotse cannot read ``path`` itself.
    copy: str = ""


@dataclass(frozen=True)
class Columns:
    """What the columns of some records mean."""

    #: The columns of each role. A record's value is the first of them that is filled.
    roles: Mapping[str, Sequence[str]]
    #: The columns that are not kept on the cut, besides those that it shows as fields of its own.
    dropped: Sequence[str] = ()
    #: The unit of each column of times that is not in seconds: ``ms`` or ``samples``.
    units: Mapping[str, str] = field(default_factory=dict)
    #: Whether times that span a clip's whole length may say where it was cut from.
    times_may_be_origins: bool = False
    #: The columns without a role whose values could be times, if the rows have no known ones. The gate watches them.
    possible_times: Sequence[str] = ()
    #: Where the rows' conversations are, if they have any.
    chat: ChatColumns | None = None

    @cached_property
    def prefixes(self) -> dict[str, str]:
        """What the roles of each side begin with. Records that are no pairs have the one side ``""``."""
        return {side: f"{side}_" for side in SIDES} if "source_audio" in self.roles else {"": ""}

    @cached_property
    def audio(self) -> list[str]:
        """The column of each side's audio."""
        return [self.roles[f"{prefix}audio"][0] for prefix in self.prefixes.values()]

    @cached_property
    def not_kept(self) -> frozenset[str]:
        """The columns that do not go to ``cut.custom``. A role's very name would hide the cut's own field."""
        shown = [
            names[0]
            for role, names in self.roles.items()
            if role not in CHAT_ROLES and (not role.endswith("duration") or meaning_of(names[0]))
        ]
        return frozenset((*ROLES, *shown, *self.dropped)) - set(CHAT_ROLES)


#: For a reader that knows its layout, and calls each value by the name of its role.
BY_ROLE = Columns({role: [role] for role in CLIP_ROLES})


@dataclass(slots=True)
class Record:
    """One row of a corpus."""

    #: The file and line to name in a rejection.
    place: str
    #: Its cells by column, as they were typed. Audio that has been looked for is an :class:`Audio`.
    values: dict[str, Any]
    #: Its id, where no column gives one. If this is empty too, the id comes from the audio.
    name: str = ""
    #: The split that its place in the corpus puts it in.
    split: str = ""
    #: Why it cannot be used, with the remedy. Unlike a bare rejection, it accounts for the audio in ``values``.
    problem: str | None = None
    columns: Columns = BY_ROLE

    def audio(self) -> list[Audio]:
        """The audio of each side that has any."""
        return [value for column in self.columns.audio if isinstance(value := self.values.get(column), Audio)]


@dataclass(slots=True)
class ReadyCut:
    """A row that Lhotse's own manifests describe, and that is passed on as it is."""

    row: CutRow
    #: The file and line to name in a rejection.
    place: str
    #: Its audio files. Those that have no header yet must turn out to be sound.
    files: list[Audio]
    #: Why it cannot be used, with the remedy. Then ``row`` need only have an id.
    problem: str | None = None

    def audio(self) -> list[Audio]:
        """Its audio files."""
        return self.files


def flatten(values: Mapping[str, Any], _depth: int = 1) -> dict[str, Any]:
    """``values`` with each nested key spelled out, as in ``audio.path``.

    :raises DataError: if objects and lists are nested past the limit.
    """
    if {dict, list}.isdisjoint(map(type, values.values())):
        return dict(values)
    if _depth == 1:
        _check_nesting(values)
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": member for name, member in flatten(value, _depth + 1).items()}
        else:
            flat[key] = value
    return flat


def _check_nesting(values: Mapping[str, Any]) -> None:
    level: list[Any] = [values]
    for _ in range(MAX_NESTING):
        members = (member for each in level for member in (each if isinstance(each, list) else each.values()))
        if not (level := [member for member in members if isinstance(member, dict | list)]):
            return
    raise DataError(f"its values are nested more than {MAX_NESTING} levels deep. Flatten them.")


def as_text(value: Any) -> str:
    """A single value as a table's cell would hold it. Null, NaN, lists and bytes give an empty one."""
    if isinstance(value, str):
        return tidy(value)
    if isinstance(value, bool):
        return json.dumps(value)
    if (isinstance(value, float) and math.isfinite(value)) or isinstance(value, int):
        return str(value)
    return ""


def cell_of(value: Any) -> str:
    """The same, but a list of one audio file, as in ``"audios": ["a.wav"]``, stands for that file."""
    if isinstance(value, list) and len(value) == 1 and has_audio_suffix(as_text(value[0])):
        value = value[0]
    return as_text(value)


def first_filled(record: Record, columns: Sequence[str]) -> str:
    """The record's cell in the first of ``columns`` that it fills; empty if there is none."""
    for column in columns:
        if cell := cell_of(record.values.get(column)):
            return cell
    return ""


def is_storable(value: Any) -> bool:
    """Whether a value is filled, and JSON can hold it."""
    if isinstance(value, str):
        return bool(value) and not is_undecoded(value)
    if isinstance(value, int | float):
        return isinstance(value, int) or math.isfinite(value)
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError):
        return False
    return value is not None
