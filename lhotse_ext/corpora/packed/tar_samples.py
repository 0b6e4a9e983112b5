"""Gathering a WebDataset's members into samples: ``KEY.mp3`` and ``KEY.json`` belong together."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lhotse_ext.audio.tars import Member
from lhotse_ext.corpora.lines import MAX_LINE_BYTES
from lhotse_ext.corpora.metadata import flatten
from lhotse_ext.corpora.names import has_audio_suffix, is_paperwork, is_visible, meaning_of
from lhotse_ext.corpora.packed.members import OpenTar
from lhotse_ext.corpora.packed.samples import Sample
from lhotse_ext.errors import DataError

_TEXT_SUFFIXES = ("txt", "text", "transcript", "lab", "cls")
_MOST_BYTES = 16 * MAX_LINE_BYTES


def group_members(members: Iterable[Member]) -> dict[str, list[tuple[str, str, Member]]]:
    """Each key's members, which need not be neighbours. Each comes with its label, such as ``input``, and its suffix.

    WebDataset ends a key at the first dot. Ids such as ``LJ001.0002`` have dots too, so here a word before the suffix
    is a label only if it is a known one or if most samples have it.
    """
    named = [(member.name.removeprefix("./"), member) for member in members]
    named = [(name, member) for name, member in named if all(map(_is_content, name.split("/")))]
    parts = [(*_split_name(name), member) for name, member in named]
    stems = {stem for stem, _, _, _ in parts}
    uses = Counter(word for _, word in {(stem, word) for stem, word, _, _ in parts} if word[:1].isalpha())
    labels = {word for word, count in uses.items() if meaning_of(word) or 2 * count > max(2, len(stems))}
    groups = defaultdict(list)
    for stem, word, suffix, member in parts:
        if word in labels or not word:
            groups[stem].append((word, suffix, member))
        else:
            groups[f"{stem}.{word}"].append(("", suffix, member))
    return groups


def read_samples(tar: OpenTar, shard: Path, encoding: str | None) -> Iterator[Sample]:
    """The samples of a tar, in the order of their first members.

    :param shard: the file that the user knows it as.
    """
    for key, members in group_members(tar.members).items():
        has_audio = any(has_audio_suffix(member.name) for _, _, member in members)
        if not has_audio and is_paperwork(f"{key.rpartition('/')[2]}."):
            continue
        sample = Sample(f"{shard}, sample {key}", key, f"{shard.name.partition('.')[0]}/{key}")
        try:
            if not has_audio:
                raise DataError("it has no audio member. Add one, or remove the others.")
            for label, suffix, member in members:
                _add_member(sample, tar, member, label, suffix, encoding)
        except DataError as error:
            sample.problem = str(error)
        yield sample


def _is_content(name: str) -> bool:
    return name in ("..", ".") or is_visible(name)  # macOS packs a hidden ._KEY.wav with each file.


def _split_name(name: str) -> tuple[str, str, str]:
    """Split ``a/b.input.MP3`` into ``a/b``, ``input`` and ``mp3``. The last two may be empty."""
    folder, slash, base = name.rpartition("/")
    words = base.rsplit(".", 2)
    suffix = words.pop().lower() if len(words) > 1 else ""
    word = words.pop() if len(words) > 1 else ""
    return folder + slash + words[0], word, suffix


def _add_member(sample: Sample, tar: OpenTar, member: Member, label: str, suffix: str, encoding: str | None) -> None:
    if has_audio_suffix(member.name):
        column = f"{label}_audio" if label and "audio" not in label else label or "audio"
        if column in sample.audio:
            raise DataError(f"it has more than one audio member like {member.name}. Keep one.")
        sample.audio[column] = tar.clip(member)
        return
    if suffix == "json":
        record = _parse_json(member, _read_text(tar, member, encoding))
        side = meaning_of(f"{label}_audio") if label else None
        is_about_one_side = side is not None and side[0] != "audio"
        values = {f"{label}_{key}": value for key, value in record.items()} if is_about_one_side else record
    elif suffix in _TEXT_SUFFIXES or meaning_of(suffix):
        values = {_text_column(label, suffix): _read_text(tar, member, encoding)}
    else:
        return
    for column, value in values.items():
        if column in sample.values and sample.values[column] != value:
            raise DataError(f"{member.name} gives {column!r} a second value. Keep one.")
        sample.values[column] = value


def _text_column(label: str, suffix: str) -> str:
    """The column for ``KEY.txt``, ``KEY.speaker``, ``KEY.normalized.txt`` or ``KEY.input.speaker``."""
    if suffix in ("txt", "lab"):
        return label or "txt"
    return f"{label}_{suffix}" if label else suffix


def _read_text(tar: OpenTar, member: Member, encoding: str | None) -> str:
    if not member.is_plain or member.size > _MOST_BYTES:
        raise DataError(
            f"{member.name} is a link, or is over the limit of {_MOST_BYTES >> 20} MiB. Pack the text itself."
        )
    content = tar.read(member)
    try:
        return content.decode(encoding or json.detect_encoding(content))
    except UnicodeError:
        raise DataError(f"{member.name} is not {encoding or 'UTF-8'}. Name its encoding with --encoding.") from None


def _parse_json(member: Member, text: str) -> dict[str, Any]:
    try:
        record = json.loads(text.lstrip("\ufeff"), strict=False)
        if isinstance(record, dict):
            return flatten(record)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{member.name} is not valid JSON ({error}). Correct it.") from None
    raise DataError(f'{member.name} is not an object. Write {{"text": ...}}.')
