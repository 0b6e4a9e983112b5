"""Which column plays which role: by the user's word, then by its name, then by its values. Doubt is refused."""

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from lhotse_ext.corpora.names import (
    CHAT_ROLES,
    ROLES,
    SPLITS,
    TIME_ROLES,
    fold,
    has_audio_suffix,
    meaning_of,
    split_named,
    time_named,
)
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.records import Columns, Record, as_text, cell_of, first_filled, flatten
from lhotse_ext.corpora.tables.conversations import ChatColumns, find_chat
from lhotse_ext.corpora.tables.values import (
    Sample,
    are_paths,
    are_times,
    could_be_speakers,
    find_labels,
    find_text,
    is_prose,
    is_unnamed,
)
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.store.parts import SIDES

#: Names that stand for transcripts only where no usual name does, since they may also stand for counts or ids.
_WORDS = ("words", "utterance", "script")
_TEXT_FILES = re.compile(r"(text|txt|transcript(ion)?|sentence|label|lab)s?(file|path|filepath|filename)?")
_INSTRUCTION = re.compile(r"instruct|prompt|question|query|task|request|command|^(input|user)$")
_EDGE_WORD = re.compile(r"^(?!orig|source|src|.*(date|year)).*(start|begin|onset|offset|stop|end)")
#: A number, perhaps with a unit, or a range such as ``[0, 3]`` or ``0:00 to 0:03``.
_LIKE_TIMES = re.compile(r"\W*\d([\W\d]|to|sec|[hms])*")


def find_columns(
    path: Path,
    records: Sequence[Record],
    options: CorpusOptions,
    exists: Callable[[str], bool] = lambda cell: False,
    names: Sequence[str] = (),
    delimiter: str | None = None,
) -> Columns:
    """Give the columns of a corpus their roles, going by a sample of its sound records.

    :param exists: says whether a cell names an audio file that is there.
    :param names: the columns in order, if the corpus lists them.
    :param delimiter: that of a table of text.
    :raises DataError: if it is unclear what a column holds that would change the cuts.
    """
    sample = Sample(path, records, names)
    finder = _RoleFinder(sample, options, exists)
    finder.settle_audio()
    finder.settle_times()
    finder.settle_chat()
    finder.settle_texts()
    possible_times = finder.possible_times()
    finder.settle_labels(delimiter)
    finder.settle_split()
    finder.settle_rows()
    roles = {role: columns for role, columns in finder.roles.items() if columns}
    times = [columns[0] for role, columns in roles.items() if role.endswith(TIME_ROLES)]
    # NeMo's "offset" always counts from the start of the file, and so do the columns that the user names.
    are_offsets = "offset" in map(fold, times) or any(role.endswith("start") for role in finder.given)
    return Columns(
        roles,
        dropped=[name for name in sample.names if is_unnamed(name) and name not in roles.get("instruction", ())],
        units={column: unit for column in times if (unit := options.time_unit or _unit_of(column))},
        times_may_be_origins=not are_offsets,
        possible_times=[column for column in possible_times if column in finder.free],
        chat=finder.chat,
    )


def labelled_values(json_object: Mapping[str, Any], options: CorpusOptions) -> dict[str, Any]:
    """An object that describes one clip, with its text, speaker, language and gender under the names of their roles."""
    values = flatten(json_object)
    labels = {}
    for role in ("text", "speaker", "language", "gender"):
        for key in _keys_for(role, tuple(values), options.columns.get(role, "")):
            if as_text(values[key]) or isinstance(values[key], list):
                labels[role] = values.pop(key)
                break
    return {key: value for key, value in values.items() if key not in ROLES or key in CHAT_ROLES} | labels


@lru_cache(256)
def _keys_for(role: str, keys: tuple[str, ...], chosen: str | int | None) -> list[str]:
    """The keys that may hold a role, best first. ``chosen`` is the user's choice, or empty if there is none."""
    if isinstance(chosen, int):
        raise ConfigError(f"--column {role}={chosen}: this corpus has keys, not numbered columns. Give a name.")
    if chosen != "":
        return [key for key in keys if chosen and fold(key) == fold(chosen)]
    ranks = {key: meaning[1] for key in keys if (meaning := meaning_of(key)) and meaning[0] == role}
    return sorted(ranks, key=ranks.__getitem__)


def unknown_times(path: Path, columns: str) -> DataError:
    """The refusal of a table whose ``columns`` may hold its times."""
    return DataError(
        f"{path}: columns {columns} may say where each row starts and ends in its audio. If so, name them with "
        "--column start=COLUMN --column end=COLUMN (or duration=COLUMN). If not, pass --column start= --column end=."
    )


def _unit_of(column: str) -> str:
    """The unit that a column's name ends in. It is empty for seconds."""
    if re.search(r"(?<!fro)(ms|msecs?|millis(ec(ond)?s?)?)$", fold(column)):  # "from_sec" is in seconds.
        return "ms"
    return "samples" if re.search(r"samples?$", fold(column)) else ""


class _RoleFinder:
    """Settles one kind of role after another. A role with no columns is one that the user has left empty."""

    def __init__(self, sample: Sample, options: CorpusOptions, exists: Callable[[str], bool]) -> None:
        self._sample, self._cells, self._path = sample, sample.cells, sample.path
        named = {name: sum(map(has_audio_suffix, cells)) for name, cells in sample.cells.items()}
        self._files = [n for n, cells in sample.cells.items() if n in sample.packed or 2 * named[n] > len(cells)]
        found = {name: sum(map(exists, sample.cells[name])) for name in self._files}
        if not any(found.values()):  # Only then is it worth the search through all folders for names without suffixes.
            found = {name: sum(map(exists, cells)) for name, cells in sample.cells.items()}
        #: How likely each column is to be the audio's.
        self._scores = {name: (name in sample.packed, found.get(name, 0), named[name]) for name in sample.names}
        self.given = {role: self._look_up(role, column) for role, column in options.columns.items()}
        self.roles = self._by_name() | self.given
        self.chat: ChatColumns | None = None

    @property
    def free(self) -> list[str]:
        """The columns that have no role so far."""
        taken = {column for columns in self.roles.values() for column in columns}
        taken |= self.chat.names if self.chat else set()
        return [name for name in self._sample.names if name not in taken]

    def settle_audio(self) -> None:
        """Find the column of audio, or the two of a table of pairs."""
        roles = self.roles
        for role, columns in roles.items():
            if role.endswith("audio"):
                columns.sort(key=self._scores.__getitem__, reverse=True)
        if not self.given.get("audio"):
            for role in ("audio", "text") if roles.get("target_audio") else ():
                if role in roles and f"source_{role}" not in roles and f"target_{role}" in roles:
                    roles[f"source_{role}"] = roles.pop(role)  # Beside an answer, "text" is the question's.
            if all(roles.get(f"{side}_audio") for side in SIDES):
                roles.pop("audio", None)
                return
        if any(self.given.get(f"{side}_audio") for side in SIDES):
            raise ConfigError("Pairs need both --column source_audio=COLUMN and --column target_audio=COLUMN.")
        sided = {role: roles.pop(role) for role in list(roles) if role.startswith(SIDES)}
        packed = self._sample.packed
        if not roles.get("audio") or (packed and roles["audio"][0] not in packed and "audio" not in self.given):
            roles["audio"] = [self._unnamed_audio()]
        for column in (column for side in SIDES for column in sided.get(f"{side}_text", ())):
            if fold(column).replace("text", "") in fold(roles["audio"][0]):  # "question" goes with "question_audio".
                roles.setdefault("text", [column])

    def settle_times(self) -> None:
        """Find the times that have one of their less usual names, such as ``begin_time`` or ``Start (ms)``."""
        roles = self.roles
        found: dict[str, list[str]] = {}
        for column in self.free:
            if (role := time_named(column)) and are_times(self._cells[column]):
                found[role] = [*found.get(role, []), column]
        if "onset" in map(fold, found.get("start", [])) and "start" not in self.given and "end" not in roles:
            roles["end"] = roles.pop("start", [])  # Beside "onset", "offset" is where the sound ends.
        for role, columns in found.items():
            # Without a start, these names more often stand for something else, such as the length of the text.
            name = fold(columns[0])
            needs_start = name == "to" or (role.endswith("duration") and not name.startswith("dur"))
            start = role.removesuffix("duration").removesuffix("end") + "start"
            is_sided = role.startswith(SIDES)
            if role in roles or is_sided == ("audio" in roles) or (needs_start and not (roles | found).get(start)):
                continue
            if len(columns) > 1:
                raise DataError(
                    f"{self._path}: the {role} could be in column {self._sample.label(*columns)}. "
                    f"Choose one with --column {role}=NAME."
                )
            roles[role] = columns

    def settle_chat(self) -> None:
        """Find the conversations about the recordings. The answers of pairs are spoken, so those have none."""
        if "audio" in self.roles:
            rows = [record.values for record in self._sample.records]
            files = [] if self.given.get("audio") else [name for name in self.free if name in self._files]
            free = [name for name in self.free if name not in self._files]
            self.chat = find_chat(self._path, rows, free, files, self.roles)

    def settle_texts(self) -> None:
        """Find the transcripts where no column has a usual name for them."""
        roles, cells = self.roles, self._cells
        prose = [column for column in self.free if is_prose(cells[column])]
        for role in ["text"] if "audio" in roles else [f"{side}_text" for side in SIDES]:
            if role == "text" and role not in roles and self.chat:
                roles[role] = []
            elif role == "text" and role not in roles:
                roles[role] = (
                    self._unusual_text()
                    if self._sample.has_header
                    else find_text(self._sample, self.free, roles["audio"][0])
                )
            elif role not in roles and (unknown := [name for name in prose if not _INSTRUCTION.search(fold(name))]):
                raise DataError(
                    f"{self._path}: no column has a usual name for the {role.replace('_', ' ')}, but it could be in "
                    f"{self._sample.label(*unknown)}. Choose with --column {role}=NAME, or pass --column {role}=."
                )
            paths = cells[roles[role][0]] if roles.get(role) else []
            if are_paths(paths) and not any(path.lower().endswith((".txt", ".lab")) for path in paths):
                raise DataError(
                    f"{self._path}: column {self._sample.label(roles[role][0])} holds paths such as {paths[0]!r}, "
                    f"not transcripts. Choose another with --column {role}=NAME."
                )

    def possible_times(self) -> list[str]:
        """The columns that could hold times under unknown names, in a table that has no known ones.

        :raises DataError: if their names suggest that they do, or if only one edge of each row is known.
        """
        roles, sample = self.roles, self._sample
        has_times = roles.get("start") and (roles.get("end") or roles.get("duration"))
        if has_times or sample.packed or "audio" not in roles or {"start", "end"} & self.given.keys():
            return []
        possible = []
        for column in self.free + roles.get("duration", []):
            values = [str(value) for record in sample.records if (value := record.values.get(column)) not in ("", None)]
            if 2 * sum(bool(_LIKE_TIMES.fullmatch(value[:40])) for value in values) > len(values):
                possible.append(column)
        if known := roles.get("start") or roles.get("end"):
            edges = [known[0], *possible]
        else:
            fractions = [c for c in possible if is_unnamed(c) and any("." in cell for cell in self._cells[c])]
            edges = fractions + [column for column in possible if _EDGE_WORD.search(fold(column))]
        if len(edges) > 1:
            raise unknown_times(self._path, sample.label(*edges[:2], joint=" and "))
        return possible

    def settle_labels(self, delimiter: str | None) -> None:
        """Find the speaker and the language where names do not say."""
        if not self._sample.has_header and "audio" in self.roles:
            self.roles |= find_labels(self._sample, self.free, self.roles, delimiter)
        for column in self.free:  # Orpheus's datasets call the speaker so, and most others the place of origin.
            cells = self._cells[column]
            is_few_numbers = 0 < len(cells) <= 20 and all(map(str.isdigit, cells))
            if (
                fold(column) == "source"
                and "speaker" not in self.roles
                and (could_be_speakers(cells) or is_few_numbers)
            ):
                raise DataError(
                    f"{self._path}: it is unclear whether column {column!r}, with values such as {cells[0]!r}, names "
                    f"the speaker. If it does, pass --column speaker={column}; otherwise pass --column speaker=."
                )

    def settle_split(self) -> None:
        """Find a column of splits by its values, whatever it is called."""
        if "split" in self.roles:
            return
        certain, doubtful = [], []
        for column in self.free:
            values = {cell.lower() for (cell,) in self._sample.rows(column)}
            if not values or len(values) > 12 or any(re.search(r" .* |[/\\]", value) for value in values):
                continue
            kinds = set(map(split_named, values))
            is_flag = split_named(column) and len(values) == 2 and values <= {"0", "1", "true", "false", "yes", "no"}
            if values <= SPLITS.keys() - {"valid", "val", "dev"} or len(kinds - {""}) > 1:
                certain.append(column)
            elif (is_flag and split_named(column) != "dev") or (len(values) <= 4 and values & {"train", "test"}):
                doubtful.append(column)
        if certain and not self._disagree(certain):
            self.roles["split"] = certain
        elif certain or doubtful:
            raise DataError(
                f"{self._path}: column {self._sample.label(*(certain or doubtful))} may say which split a row belongs "
                "to. If so, choose it with --column split=NAME; to keep all rows in one part, pass --column split=."
            )

    def settle_rows(self) -> None:
        """See what tells the rows apart: their ids, unless those repeat, and the instructions for one recording."""
        roles, free = self.roles, self.free
        if "instruction" not in roles:
            roles["instruction"] = [c for c in free if _INSTRUCTION.search(fold(c))]
            roles["instruction"] += [*self.chat.instruction, *self.chat.messages] if self.chat else []
        if roles.get("id") and "id" not in self.given and self._ids_repeat():
            del roles["id"]

    def _look_up(self, role: str, column: str | int | None) -> list[str]:
        """The column that the user named."""
        names = self._sample.names
        if column is None:
            return []
        if isinstance(column, int):
            if 1 <= column <= len(names):
                return [names[column - 1]]
            problem = f"has columns 1 to {len(names)}"
        elif matches := [name for name in names if fold(name) == fold(column)]:
            return [column if column in names else matches[0]]
        elif self._sample.has_header:
            problem = f"has the columns {', '.join(map(repr, names))}"
            if nearest := difflib.get_close_matches(column, names, n=1):
                problem += f". The nearest is {nearest[0]!r}"
        else:
            problem = "has no header. Give the column's number"
        raise ConfigError(f"--column {role}={column}: {self._path} {problem}.")

    def _by_name(self) -> dict[str, list[str]]:
        taken = {column for columns in self.given.values() for column in columns}
        ranked: dict[str, dict[str, int]] = {}
        for name in self._sample.names:
            if (meaning := meaning_of(name)) and (name not in taken or meaning[0] == "id"):
                role, rank = meaning
                if role.startswith(SIDES) and name in self._files:  # A bare "question" may be text or a file.
                    role = role.replace("_text", "_audio")
                ranked.setdefault(role, {})[name] = rank
        for role, ranks in ranked.items():
            best = [name for name, rank in ranks.items() if rank == min(ranks.values())]
            is_needed = role in ("text", "start", "end") or (role.endswith("text") and "target_audio" in ranked)
            if is_needed and role not in self.given and self._disagree(best):
                raise DataError(
                    f"{self._path}: the {role.replace('_', ' ')} could be in column {self._sample.label(*best)}. "
                    f"Choose one with --column {role}=NAME, or by its number."
                )
        return {role: sorted(ranks, key=ranks.__getitem__) for role, ranks in ranked.items()}

    def _disagree(self, columns: list[str]) -> bool:
        """Whether some row has different values in these columns."""
        rows = ({cell_of(record.values.get(column)) for column in columns} for record in self._sample.records)
        return len(columns) > 1 and any(len(cells - {""}) > 1 for cells in rows)

    def _unnamed_audio(self) -> str:
        """The column that holds or names the audio. Ids may be file names too, as in LJSpeech."""
        ids, sample = self.roles.get("id", []), self._sample
        files = sample.packed or [column for column in self._files if column in self.free]
        if len(sample.packed) > 1 or self._disagree(files):
            raise DataError(
                f"{self._path}: columns {sample.label(*files, joint=' and ')} each have audio. Choose one with "
                "--column audio=COLUMN, or for pairs give --column source_audio=COLUMN and likewise source_text, "
                "target_audio and target_text."
            )
        if files:
            return files[0]
        candidates = [column for column in sample.names if column in ids or column in self.free]
        best = max(candidates, key=self._scores.__getitem__, default=None)
        if best is not None and any(self._scores[best]):
            return best
        if ids or (candidates and not sample.has_header):  # No file is there. The rows will report the paths tried.
            return (ids or candidates)[0]
        raise DataError(
            f"{self._path}: no column names audio files that exist; it has {sample.label(*sample.names, joint=', ')}. "
            "Name the column with --column audio=NAME, or the files' folder with --audio-dir."
        )

    def _unusual_text(self) -> list[str]:
        """The transcripts under a header that has no usual name for them. Some corpora plainly have none."""
        sample, cells, free = self._sample, self._cells, self.free
        words = [c for c in free if fold(c) in _WORDS and any(" " in cell or cell.isalpha() for cell in cells[c])]
        files = [c for c in free if _TEXT_FILES.fullmatch(fold(c)) and are_paths(cells[c])]
        if len(words + files) == 1:
            return words + files
        if sample.packed and all(column.endswith(".path") or column in sample.packed for column in free):
            return []
        raise DataError(
            f"{self._path}: no column has a usual name for transcripts, such as 'text'; it has "
            f"{sample.label(*sample.names, joint=', ')}. Choose one with --column text=NAME, or pass --column text= to "
            "go without. For instructions and answers, pass --column instruction=NAME --column answer=NAME."
        )

    def _ids_repeat(self) -> bool:
        """Whether the id column numbers something other than rows, such as sentences that several people read."""
        texts: dict[tuple[str, str], list[str]] = {}
        repeats = retakes = 0
        seen = set()
        for record in self._sample.records:
            cut_id, split, text = (first_filled(record, self.roles.get(role, ())) for role in ("id", "split", "text"))
            row = record.name, repr(record.values)
            if cut_id and row not in seen:
                seen.add(row)
                earlier = texts.setdefault((cut_id, record.split or split), [])
                repeats, retakes = repeats + bool(earlier), retakes + (text in earlier[:1])
                earlier.append(text)
        return repeats > max(2, len(seen) // 20) or 0 < repeats == retakes > len(seen) // 20
