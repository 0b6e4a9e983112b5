"""From Whisper's attention to the frames of each word: the best path through it, one character after another."""

from collections.abc import Callable, Sequence

import numpy as np

from lhotse_ext.alignment.aligner import Core

_PAUSE_BONUS = 1.0  # This equals a frame's whole attention, so that a quiet frame goes between words if it can.
_UNREAD_SCORE = 0.5  # The speech that follows a window's text scores this much for each frame.


def attention_by_character(
    spellings: Sequence[str], spell: Callable[[str], list[int]], attend: Callable[[list[int]], np.ndarray]
) -> np.ndarray:
    """What :func:`follow_attention` takes.

    :param spell: gives a character's tokens. Attention is sharper on these than on word pieces.
    :param attend: gives the attention while each of some tokens, and then the end, is written.
    """
    spelled = [spell(character) for spelling in spellings for character in f" {spelling}"]
    rows = attend([token for tokens in spelled for token in tokens])
    sizes = np.array([*map(len, spelled), 1])  # Outside ASCII, a character can be several tokens.
    return np.add.reduceat(rows, np.cumsum(sizes) - sizes) / sizes[:, None]


def follow_attention(
    attention: np.ndarray,
    spellings: Sequence[str],
    quiet: np.ndarray,
    more_text: bool = False,
    more_audio: bool = False,
) -> list[Core]:
    """The words that the best path passes, each from the attention's peak on its first letter to that on its last.

    :param attention: on each frame, with a row for each word's space and letters, and a last row for the end.
    :param more_text: whether the audio may go on beyond the text, as with ``more_audio`` the text may beyond the audio.
    """
    ends = np.cumsum([len(spelling) + 1 for spelling in spellings])  # The rows of the spaces after the words.
    scores = attention / (np.linalg.norm(attention, axis=0) + 1e-12)
    if more_text:
        scores[-1] = _UNREAD_SCORE
    scores[[0, *ends]] += _PAUSE_BONUS * quiet
    path = _best_path(scores, open_end=more_audio)

    def peak(row: int) -> int:
        frames = np.flatnonzero(path == row)
        return int(frames[attention[row, frames].argmax()])

    return [
        Core(peak(end - len(spelling)), peak(end - 1) + 1)
        for spelling, end in zip(spellings, ends, strict=True)
        if end - 1 <= path[-1]
    ]


def _best_path(scores: np.ndarray, open_end: bool) -> np.ndarray:
    """For each frame of ``(rows, frames)``, its row on the path with the highest sum that skips no row.

    The first and last rows, the pauses around the text, may go without frames. With ``open_end``, any rows at the
    end may.
    """
    rows, frames = scores.shape
    totals = np.where(np.arange(rows) < 2, scores[:, 0], -np.inf)
    entered = np.zeros((frames, rows), bool)
    for frame in range(1, frames):
        entered[frame, 1:] = totals[:-1] > totals[1:]
        totals[1:] = np.maximum(totals[:-1], totals[1:])
        totals += scores[:, frame]
    first = 0 if open_end else rows - 2
    row = first + int(totals[first:].argmax())
    path = np.empty(frames, int)
    for frame in reversed(range(frames)):
        path[frame] = row
        row -= int(entered[frame, row])
    return path
