"""The names that people give to columns, splits, files and folders, and what each one means."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from lhotse_ext.store.parts import SIDES

#: What a table can say about one clip. In a table of pairs, each of these exists once for each side.
CLIP_ROLES = ("audio", "text", "speaker", "language", "gender", "start", "end", "duration")
TIME_ROLES = CLIP_ROLES[-3:]
#: What makes up a conversation about a clip. These columns are also kept on its cut.
CHAT_ROLES = ("instruction", "answer", "messages")
ROLES = ("id", "split", *CHAT_ROLES, *CLIP_ROLES, *(f"{side}_{role}" for side in SIDES for role in CLIP_ROLES))

#: Videos, and the same containers without their pictures.
VIDEO_SUFFIXES: tuple[str, ...] = (".mp4", ".m4v", ".mov", ".mkv", ".avi", ".wmv", ".asf", ".flv", ".3gp", ".ogv")
VIDEO_SUFFIXES += (".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".mka", ".m4b", ".weba")
#: The files whose audio is decoded into a copy.
CONTAINER_SUFFIXES = (".m4a", ".aac", ".wma", ".webm", *VIDEO_SUFFIXES)
#: In order of preference, for a name that is given without its suffix.
AUDIO_SUFFIXES: tuple[str, ...] = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".aiff", ".aif", ".sph")
AUDIO_SUFFIXES += (".au", ".caf", ".w64", *CONTAINER_SUFFIXES)
#: Folders that only say "the audio is here". They are searched, and they are no part of an id.
#: Ids depend on this list and the one above, so adding to either would change some.
AUDIO_FOLDERS = ("wavs", "wav", "clips", "audio", "audios", "recordings", "flac", "mp3", "data")
#: Folders that hold the lists of a corpus's splits, whose paths start at the corpus.
LIST_FOLDERS = ("split", "splits")

#: The part for each usual name of a split.
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "eval": "eval"}
SPLITS |= dict.fromkeys(("dev", "val", "valid", "validation"), "dev")

# Lower case without separators. Names on an earlier line win over those on a later one.
_COLUMNS = {
    "id": ["id uttid utteranceid cutid pairid segmentid", "clipid fileid audioid sampleid key utt uid"],
    "split": ["split subset"],
    "audio": [
        "audio audiofile audiofilepath audiofilename audiopath audioname file filename filepath path "
        "wav wavfile wavfilename wavpath wavname clip clipname recording fname audios wavs"
    ],
    "text": [
        "normalizedtext normalisedtext textnormalized textnormalised normalizedtranscript "
        "normalisedtranscript normalizedtranscription normalisedtranscription normalized normalised",
        "text transcript transcription sentence",
        "rawtext originaltext textoriginal rawtranscription txt wrd",
        "transcripts transcripttext transcriptiontext sentencetext utterancetext spokentext",
    ],
    "speaker": ["speaker", "speakerid spkid", "speakername spk voice", "clientid"],
    "language": ["language lang", "locale"],
    "gender": ["gender sex"],
    "start": ["start offset starttime"],
    "end": ["end endtime"],
    "duration": ["duration"],
}
_SIDE_WORDS = {
    "source": "source question prompt input query user src q",
    "target": "target answer response output reply assistant tgt a",
}


def _list_meanings() -> Iterator[tuple[str, tuple[str, int]]]:
    """Every known column name, with its role and rank."""
    plain = [
        (name, role, rank)
        for role, lines in _COLUMNS.items()
        for rank, line in enumerate(lines)
        for name in line.split()
    ]
    for side, words in _SIDE_WORDS.items():
        for word in words.split():
            if len(word) > 1:
                yield word, (f"{side}_text", len(_COLUMNS["text"]))
            for name, role, rank in plain:
                if role in CLIP_ROLES:
                    yield word + name, (f"{side}_{role}", rank)
                    yield name + word, (f"{side}_{role}", rank)
    yield from ((name, (role, rank)) for name, role, rank in plain)


_MEANINGS = dict(_list_meanings())
_TIME_NAME = re.compile(
    rf"(?:(?P<source>{_SIDE_WORDS['source'].replace(' ', '|')})|(?P<target>{_SIDE_WORDS['target'].replace(' ', '|')}))?"
    r"(?:segment|seg|utterance|utt|clip|chunk|audio|wav|timestamp|time|t)?"
    r"(?:(?P<start>start|begin|beginning|onset|offset|from|tmin|xmin)|(?P<end>end|stop|finish|to|tmax|xmax)"
    r"|(?P<duration>duration|dur|length))"
    r"(?:time|timestamp|ts|at)?(?:in)?(?:s|secs?|seconds?|ms|msecs?|millis|milliseconds?|samples?|hhmmss|mmss)?"
)


def fold(name: str) -> str:
    """``name`` without the differences that typing makes: ``File Name`` and ``file_name`` fold alike."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def fold_case(name: str) -> str:
    """A file's name without its letter case, and with accents stored one way."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def is_visible(name: str) -> bool:
    """Whether a file or folder is the user's own, and not hidden or left by macOS or Office."""
    return not name.startswith((".", "__MACOSX", "~$"))


def is_paperwork(name: str) -> bool:
    """Whether a file's name shows that it describes a corpus and is neither a table nor a transcript."""
    stems = "readme|licen[cs]e|copying|notes?|changelog|requirements|rejected|job|config|dataset_infos?"
    return bool(re.match(rf"({stems})\.", name.lower()))


@lru_cache(4096)
def meaning_of(column: str) -> tuple[str, int] | None:
    """The role that a column's name stands for, and its rank among that role's names (lower wins)."""
    return _MEANINGS.get(fold(column))


def time_named(column: str) -> str:
    """The role that a name such as ``seg_begin_ms`` has if its column holds times; empty if there is none."""
    name = _TIME_NAME.fullmatch(fold(column))
    return "_".join(word for word, found in name.groupdict().items() if found) if name else ""


@lru_cache(4096)
def split_named(name: str) -> str:
    """The split that a name such as ``dev.tsv``, ``TestSet`` or ``train-clean-100`` belongs to; empty if none."""
    words = (re.sub("(set|data)$", "", word) for word in re.findall(r"[^\W_]+", name.lower()))
    return next((SPLITS[word] for word in words if word in SPLITS), "")


def part_for(name: str) -> str:
    """The part for a split of any name: ``dev`` for ``Validation``, ``held_out`` for ``held out``."""
    return SPLITS.get(name.lower()) or re.sub(r"[^\w.-]+", "_", name.lower())


def look_like_splits(names: Collection[str]) -> bool:
    """Whether folders with these names are splits, and not speakers of whom one is called Val."""
    splits = [split for name in names if (split := split_named(name))]
    return "train" in splits or 2 * len(splits) >= len(names)


def list_names(paths: Sequence[Path]) -> str:
    """The names of a few of ``paths``, for a message."""
    names = ", ".join(path.name for path in paths[:8])
    return f"{names} and {len(paths) - 8} more" if len(paths) > 8 else names


def split_audio_suffix(name: str) -> tuple[str, str]:
    """Split ``a.1.WAV`` into ``a.1`` and ``.WAV``. The suffix is empty if it is not one of audio."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix) if stem and dot + suffix.lower() in AUDIO_SUFFIXES else (name, "")


def has_audio_suffix(name: str) -> bool:
    """Whether ``name`` ends like an audio file's."""
    return name.rstrip().lower().endswith(AUDIO_SUFFIXES)
