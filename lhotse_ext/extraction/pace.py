"""Sizing units of work by the clock, as a model's speed varies a thousandfold between machines."""

import math


class Pace:
    """Estimates how much audio takes about ``target`` seconds to process, from how long the last unit of work took.

    :param first: the estimate before anything was timed, in seconds of audio.
    :param most: the estimate never goes above this.
    """

    def __init__(self, target: float, first: float, most: float = math.inf) -> None:
        self.audio_seconds = min(first, most)
        self._target = target
        self._most = most

    def record(self, audio_seconds: float, elapsed: float) -> None:
        """Take a finished unit into account. The estimate grows at most fourfold at a time."""
        fitting = audio_seconds * self._target / max(elapsed, 1e-3)
        self.audio_seconds = min(fitting, 4 * self.audio_seconds, self._most)

    def limit(self, audio_seconds: float) -> None:
        """Never go above ``audio_seconds`` again."""
        self._most = min(self._most, audio_seconds)
        self.audio_seconds = min(self.audio_seconds, self._most)
