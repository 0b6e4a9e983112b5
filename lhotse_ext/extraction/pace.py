"""Sizing units of work by the clock, as a model's speed varies a thousandfold between machines."""

import math


class Pace:
    """The seconds of audio that should take about ``target`` seconds to process, going by the last unit."""

    def __init__(self, target: float, first: float, most: float = math.inf) -> None:
        self.audio_seconds = min(first, most)
        self._target = target
        self._most = most

    def record(self, audio_seconds: float, elapsed: float) -> None:
        fitting = audio_seconds * self._target / max(elapsed, 1e-3)
        self.audio_seconds = min(fitting, 4 * self.audio_seconds, self._most)

    def limit(self, audio_seconds: float) -> None:
        """Never go above ``audio_seconds`` again."""
        self._most = min(self._most, audio_seconds)
        self.audio_seconds = min(self.audio_seconds, self._most)
