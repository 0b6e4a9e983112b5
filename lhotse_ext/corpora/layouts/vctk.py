"""VCTK: ``wav48_silence_trimmed/<speaker>/<id>_mic1.flac`` (or ``wav48/<speaker>/<id>.wav``) and ``txt/``.

The labels are those of Lhotse's own reader, which drops one microphone, and the clips without text, in silence.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from lhotse_ext.corpora.entries import Clip, Entry
from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.layouts.transcripts import read_transcript
from lhotse_ext.corpora.lines import read_lines
from lhotse_ext.corpora.names import split_audio_suffix
from lhotse_ext.corpora.reader import Context, Reader
from lhotse_ext.errors import DataError, Rejection

_AUDIO_FOLDERS = ("wav48_silence_trimmed", "wav48")
_MICROPHONE = re.compile(r"(.+?)(?:_(mic\d))?", re.DOTALL)


class Vctk(Reader):
    """Makes a cut of each microphone's file, and names the microphone in ``cut.mic``. Its path is the audio's."""

    layout = "VCTK"

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        # Seen from above, the older release would pass for audio with text files, and lose its speakers.
        roots = [folder.path, *folder.subfolders] if len(folder.subfolders) == 1 else [folder.path]
        found = (root / name for root in roots for name in _AUDIO_FOLDERS if (root / "txt").is_dir())
        return [cls(audio) for audio in found if audio.is_dir()][:1]

    def entries(self, context: Context) -> Iterator[Entry | Rejection]:
        root, encoding = self.path.parent.resolve(), context.options.encoding
        speakers = _read_speakers(root / "speaker-info.txt", encoding)
        heard = set()
        for folder in Folder(root / self.path.name).walk():
            for name in sorted(folder.audio_names()):
                cut_id, speaker = split_audio_suffix(name)[0], name.partition("_")[0]
                sentence, microphone = _MICROPHONE.fullmatch(cut_id).groups()  # type: ignore[union-attr]
                custom = speakers.get(speaker, {}) | ({"mic": microphone} if microphone else {})
                gender = custom.pop("gender", None)
                clip = Clip(str(folder.path / name), cut_id, None, speaker, "English", gender, custom=custom)
                entry = Entry(cut_id, clip.path, {"": clip})
                heard.add(sentence)
                try:
                    if not (transcript := root / "txt" / speaker / f"{sentence}.txt").is_file():
                        raise DataError(f"it has no transcript. Put one in {transcript} to use the clip.")
                    clip.text = read_transcript(transcript, encoding)
                except DataError as error:
                    entry.problem = str(error)
                yield entry
        for path in (path for folder in Folder(root / "txt").walk() for path in folder.files):
            if path.suffix == ".txt" and path.stem not in heard:
                yield Rejection(path.stem, f"{path} has no audio file in {self.path}. Restore it.")


def _read_speakers(path: Path, encoding: str | None) -> dict[str, dict]:
    """Each speaker's age, gender, accent and region. The older release leaves out the ``p`` of their names."""
    speakers = {}
    for words in map(str.split, read_lines(path, encoding) if path.is_file() else ()):
        if len(words) > 3 and words[1].isdecimal():
            name, age, gender, accent, *region = words
            labels = {"age": int(age), "gender": gender, "accent": accent, "region": " ".join(region)}
            speakers[f"p{name}" if name.isdigit() else name] = labels
    return speakers
