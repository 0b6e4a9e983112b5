"""Finding another clip of a cut's speaker, to take its voice from."""

import logging
from collections.abc import Iterable

from lhotse.cut import Cut

from lhotse_ext.datasets.batching import corpus_of
from lhotse_ext.errors import DataError

_log = logging.getLogger(__name__)


class SpeakerClips:
    """Cuts by corpus and speaker. If none of a corpus names a speaker, as in LJSpeech, all count as one speaker's."""

    def __init__(self, cuts: Iterable[Cut]) -> None:
        self._corpora: dict[str | None, dict[frozenset[str], list[Cut]]] = {}
        for cut in cuts:
            self._corpora.setdefault(corpus_of(cut), {}).setdefault(_speakers(cut), []).append(cut)
        for corpus, by_speaker in self._corpora.items():
            if not any(by_speaker):
                which = f"No cut of {corpus!r}" if corpus else "No cut"
                _log.warning(f"{which} names its speaker, so prompts are drawn as if all had the same one.")

    def other_than(self, cut: Cut, draw: int = 0) -> Cut:
        """A clip of the same speaker that shares no audio with ``cut``.

        :param draw: any number; it chooses among the clips.
        """
        speakers = _speakers(cut)
        # Two corpora may each have a speaker "1". Clips that name no corpus serve for the cuts of any.
        by_speaker = self._corpora.get(corpus_of(cut)) or self._corpora.get(None, {})
        if not speakers and any(by_speaker):
            raise DataError("The cut names no speaker, so no other clip can lend its voice. Name its speaker.")
        clips = by_speaker.get(speakers, [])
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
    """Whether two cuts overlap. Different ids do not rule that out, as a sampler renames the cuts it repeats."""
    if first.id == second.id:
        return True
    recording = getattr(first, "recording_id", None)
    overlap = min(first.end, second.end) - max(first.start, second.start)
    return recording is not None and recording == getattr(second, "recording_id", None) and overlap > 1e-3
