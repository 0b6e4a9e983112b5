"""Finding another clip of a cut's speaker, to take its voice from."""

import logging
from collections.abc import Iterable

from lhotse.cut import Cut

from lhotse_ext.errors import DataError

_log = logging.getLogger(__name__)


class SpeakerClips:
    """Cuts by speaker. If none names a speaker, as in LJSpeech, they all count as one speaker's."""

    def __init__(self, cuts: Iterable[Cut]) -> None:
        self._clips: dict[frozenset[str], list[Cut]] = {}
        for cut in cuts:
            self._clips.setdefault(_speakers(cut), []).append(cut)
        if list(self._clips) == [frozenset()]:
            _log.warning("No cut names its speaker, so prompts are drawn as if all had the same one.")

    def other_than(self, cut: Cut, draw: int = 0) -> Cut:
        """A clip of the same speaker that shares no audio with ``cut``.

        :param draw: any number; it chooses among the clips.
        """
        speakers = _speakers(cut)
        if not speakers and any(self._clips):
            raise DataError("The cut names no speaker, so no other clip can lend its voice. Name its speaker.")
        clips = self._clips.get(speakers, [])
        for i in range(draw, draw + len(clips)):
            if not _share_audio(cut, other := clips[i % len(clips)]):
                return other
        raise DataError(
            f"There is no other usable clip of {' and '.join(sorted(speakers)) or 'its speaker'} to take a "
            "prompt from. Add one, remove the cut, or take prompts from the clips themselves."
        )


def _speakers(cut: Cut) -> frozenset[str]:
    return frozenset(str(each.speaker) for each in cut.supervisions if each.speaker is not None)


def _share_audio(first: Cut, second: Cut) -> bool:
    """Their ids do not tell: a sampler renames the cuts that it repeats."""
    if first.id == second.id:
        return True
    recording = getattr(first, "recording_id", None)
    overlap = min(first.end, second.end) - max(first.start, second.start)
    return recording is not None and recording == getattr(second, "recording_id", None) and overlap > 1e-3
