"""Across fields: whether a sample's fields agree with each other, and the samples with one another."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from lhotse_ext.analysis.checks.transcripts import count_letters, count_words
from lhotse_ext.analysis.clips import Clip, Field
from lhotse_ext.analysis.dataset import Part
from lhotse_ext.analysis.ledger import Ledger, Place
from lhotse_ext.analysis.tallies import Distribution, Rows
from lhotse_ext.faults.catalogue import Check
from lhotse_ext.faults.fields import check_frames
from lhotse_ext.faults.leaks import HeldOut, Twin
from lhotse_ext.faults.models import difference, is_whisper, names_its_model
from lhotse_ext.faults.transcripts import check_text_ids
from lhotse_ext.store.parts import is_held_out, partner_of, side_of
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.text.transcripts import UNSPACED

_MOST_CHARACTERS_PER_TOKEN = 10
_SPECIAL_TOKENS = 2  # A start and an end token, which stand for no text.
_COUNTS_APART = 0.3
_DIGEST_VALUES = 8192


class Agreement:
    """Compares the fields of each sample of a part."""

    def __init__(self, part: Part, ledger: Ledger) -> None:
        self._part, self._ledger = part, ledger
        self._ratios = {
            name: Distribution(2)
            for name in ("characters_per_token", "aligned_to_written", "last_word_to_audio", "frames_to_audio")
        }

    def add(self, place: Place, clip: Clip) -> None:
        for name, field in clip.fields.items():
            if field.provenance.extractor:
                self._check_field(place, clip, name, field)
        if clip.text_tokens is not None:
            self._check_tokens(place, clip, clip.text_tokens)
        if clip.words:
            self._check_words(place, clip)

    def summary(self) -> dict[str, Any]:
        return {name: each.summary() for name, each in self._ratios.items()}

    def _check_field(self, place: Place, clip: Clip, name: str, field: Field) -> None:
        self._ledger.enter_array(place, name, _digest(field, clip.conversation))
        if clip.duration and field.frame_shift:
            self._ratios["frames_to_audio"].add(field.frames * field.frame_shift / clip.duration)
            with self._ledger.flagging(place):
                check_frames(name, field.provenance, (field.frames, field.width), clip.duration, field.frame_shift)

    def _check_tokens(self, place: Place, clip: Clip, tokens: np.ndarray) -> None:
        if clip.text:
            self._ratios["characters_per_token"].add(len(clip.text) / len(tokens))
            # Outside ASCII a tokenizer may need a token for each byte.
            most = len(clip.text.encode(errors="replace")) + _SPECIAL_TOKENS
            if not len(clip.text) / _MOST_CHARACTERS_PER_TOKEN <= len(tokens) <= most:
                detail = f"{len(tokens):,} tokens for {len(clip.text):,} characters"
                self._ledger.flag(Check.TOKENS_AGAINST_TEXT, place, "text_tokens", detail)
        if clip.words and all(word.tokens is not None for word in clip.words):
            in_words = sum(word.tokens or 0 for word in clip.words)
            if _far_apart(in_words, len(tokens), _SPECIAL_TOKENS):
                detail = f"{in_words:,} against {len(tokens):,}"
                self._ledger.flag(Check.WORD_TOKENS_AGAINST_TEXT, place, self._part.words_name, detail)
        if clip.has_offsets:
            with self._ledger.flagging(place):
                check_text_ids("text_tokens", tokens.tolist())

    def _check_words(self, place: Place, clip: Clip) -> None:
        name = self._part.words_name
        # Without spaces, where a word ends is the aligner's choice.
        count, unit = (count_letters, "letters") if UNSPACED.search(clip.text) else (count_words, "words")
        if written := count(clip.text):
            aligned = count(" ".join(word.text for word in clip.words))
            self._ratios["aligned_to_written"].add(aligned / written)
            if _far_apart(aligned, written):
                detail = f"{aligned:,} {unit} are aligned, and {written:,} written"
                self._ledger.flag(Check.WORDS_AGAINST_TEXT, place, name, detail)
        if (seconds := clip.seconds) and all(word.is_possible for word in clip.words):
            self._ratios["last_word_to_audio"].add(max(word.end for word in clip.words) / seconds)


class Models:
    """It is shown the clips of all the parts. The samples that another model made than most are flagged."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._groups: dict[tuple[str, str], list[tuple[Provenance, Rows]]] = defaultdict(list)  # By side and field.

    def add(self, place: Place, clip: Clip) -> None:
        for name, field in clip.fields.items():
            own, groups = field.provenance, self._groups[side_of(place.part), name]
            if names_its_model(own):
                rows = next((rows for each, rows in groups if each == own or not difference(each, own)), None)
                if rows is None:
                    groups.append((own, rows := Rows()))
                rows.add(place.row)

    def check(self) -> None:
        for (_, name), groups in self._groups.items():
            groups.sort(key=lambda group: -len(group[1]))
            for provenance, rows in groups[1:]:
                usual, usual_rows = groups[0]
                detail = f"against {len(usual_rows):,} others, {difference(usual, provenance)}"
                self._ledger.flag_rows(Check.MIXED_MODELS, rows.runs(), name, detail)


class Leaks:
    """The recordings that are both trained on and held out. It is shown the clips of all the parts."""

    def __init__(self, ledger: Ledger, held_out: HeldOut) -> None:
        self._ledger, self._held_out = ledger, held_out
        self._twins: list[tuple[Place, Twin]] = []
        self._other_ends: dict[Place, Place] = {}

    def add(self, place: Place, clip: Clip) -> None:
        if clip.cut is not None and not is_held_out(place.part) and (twin := self._held_out.twin_of(clip.cut)):
            self._twins.append((place, twin))

    def add_copies(self, places: list[Place]) -> None:
        """Note the leaks among clips that are all one recording."""
        first_of = {is_held_out(place.part): place for place in reversed(places)}
        for place in places if len(first_of) == 2 else ():
            self._other_ends.setdefault(place, first_of[not is_held_out(place.part)])

    def check(self) -> None:
        """Both ends of a leak are named, but a held-out part keeps its copy, so that its results stay comparable."""
        for place, twin in self._twins:
            # A part that breaks off, or one of which only some samples were read, may not have reached the twin.
            if other := self._ledger.find(*twin):
                self.add_copies([place, other])
        for place, other in sorted(self._other_ends.items()):
            detail = f"the same recording as {other.id} in {other.part or 'the training data'}"
            self._ledger.flag(Check.LEAKED_RECORDING, place, "", detail, like=other, keep=is_held_out(place.part))

    def has(self, one: Place, other: Place) -> bool:
        """Whether two clips were flagged as the ends of a leak."""
        return is_held_out(one.part) != is_held_out(other.part) and {one, other} <= self._other_ends.keys()


def compare_samples(ledger: Ledger, parts: Iterable[str], leaks: Leaks) -> None:
    """Flag duplicates, and halves of pairs that stand alone. Every part must have been read."""
    for place in ledger.repeated_ids():
        ledger.flag(Check.DUPLICATE_ID, place, keep=True)  # The clean copy takes each id once.
    for part in parts:
        if partner := partner_of(part):
            for place in ledger.unmatched(part, partner):
                ledger.flag(Check.UNMATCHED_ID, place, detail=f"not in {partner}")
    for place, field, first in ledger.repeated_arrays():
        if (first.part, first.id) != (place.part, place.id) and not leaks.has(place, first):
            where = "" if first.part == place.part else f" in {first.part}"
            keep = is_held_out(place.part) and not is_held_out(first.part)
            ledger.flag(Check.DUPLICATE_CONTENT, place, field, f"equal to {first.id}{where}", like=first, keep=keep)


def _far_apart(found: int, expected: int, allowance: int = 0) -> bool:
    return abs(found - expected) > _COUNTS_APART * expected + allowance


def _digest(field: Field, conversation: str) -> bytes:
    """A hash of both. Of Whisper's frames a few are enough, since each depends on the whole of its window."""
    step = max(1, field.values.size // _DIGEST_VALUES) if is_whisper(field.provenance) else 1
    digest = hashlib.sha256(f"{field.values.shape}{conversation}".encode())
    digest.update(field.values[::step].tobytes())
    return digest.digest()[:12]
