"""Fields: which are there, which must be, and what training falls back on where the others are not."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from lhotse_ext.analysis.clips import Clip
from lhotse_ext.analysis.dataset import Part
from lhotse_ext.analysis.ledger import Ledger, Place
from lhotse_ext.analysis.tallies import Rows
from lhotse_ext.faults.catalogue import Check
from lhotse_ext.store.parts import side_of
from lhotse_ext.store.provenance import Provenance


class Presence:
    """An extracted field that any clip of a part has is required of them all."""

    def __init__(self, part: Part, ledger: Ledger) -> None:
        self._part, self._ledger = part, ledger
        self.rows = range(0)
        self._declared = dict(part.required)
        self._present: dict[str, Rows] = defaultdict(Rows)
        self._usable: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self._with_text, self.with_audio = Rows(), Rows()
        self._counts: Counter[str] = Counter()

    def add(self, place: Place, clip: Clip) -> None:
        self.rows = range(self.rows.start if self.rows else place.row, place.row + 1)
        for name, provenance in clip.declared.items():
            if name not in self._declared or not self._declared[name].extractor:
                self._declared[name] = provenance
            self._present[name].add(place.row)
        for name, field in clip.fields.items():
            self._usable[name] += 1
            self._bytes[name] += field.values.size * (2 if field.dtype == "bfloat16" else field.values.itemsize)
            if field.provenance.untrained:
                self._ledger.flag(Check.UNTRAINED_WEIGHTS, place, name, str(field.provenance.model or ""))
            if clip.is_padded and field.provenance.is_codes and side_of(place.part) == "target":
                self._ledger.flag(Check.STALE_FIELD, place, name, "the answer was padded, and padding has no codes")
        has_tokens = clip.text_tokens is not None
        if clip.text or has_tokens or clip.conversation:
            self._with_text.add(place.row)
        if clip.cut is not None and clip.cut.has_recording:
            self.with_audio.add(place.row)
        self._counts["text"] += bool(clip.text)
        self._counts["conversations"] += bool(clip.conversation)
        self._counts["tokens"] += has_tokens
        self._counts["words"] += bool(clip.words)
        self._counts["untokenised"] += bool(clip.text) and not has_tokens
        self._counts["unaligned"] += bool(clip.text or has_tokens) and not clip.words

    @property
    def extracted(self) -> dict[str, Provenance]:
        """The fields that an extractor made, as opposed to arrays of the user's own."""
        return {name: provenance for name, provenance in self._declared.items() if provenance.extractor}

    @property
    def trains_on_audio(self) -> bool:
        """Whether these are questions whose embeddings training will compute from their recordings."""
        has_embeddings = not all(provenance.is_codes for provenance in self.extracted.values())
        return self._is_heard and bool(self.with_audio) and not has_embeddings

    @property
    def _is_heard(self) -> bool:
        """Whether a model only listens to these clips, as it does to questions and to those of conversations."""
        return side_of(self._part.name) == "source" or bool(self._counts["conversations"])

    def summary(self) -> dict[str, Any]:
        """Flag what is missing, and give the counts of each field."""
        for name in self.extracted:
            self._ledger.flag_rows(Check.MISSING_FIELD, self._present[name].gaps(self.rows), name)
        if self._with_text:
            self._ledger.flag_rows(Check.MISSING_TEXT, self._with_text.gaps(self.rows), self._part.text_name)

        arrays = {
            name: {
                "kind": str(provenance.extractor or ""),
                "required": bool(provenance.extractor),
                "usable": self._usable[name],
                "bytes": self._bytes[name],
            }
            for name, provenance in self._declared.items()
        }
        optional = {self._part.text_name: "text", "text_tokens": "tokens", self._part.words_name: "words"}
        if self._counts["conversations"]:
            optional["messages"] = "conversations"
        if side_of(self._part.name) != "target" and not self._counts["tokens"]:  # Only answers store tokens.
            del optional["text_tokens"]
        return {
            name: {"kind": kind, "required": False, "usable": self._counts[kind], "bytes": None}
            for name, kind in optional.items()
        } | arrays

    def compare(self, others: Mapping[str, "Presence"]) -> None:
        """Flag what the part lacks as a whole.

        :param others: every part of the dataset, by name.
        """
        side = side_of(self._part.name)
        if not self.extracted:  # Only a question's embeddings can be made during training.
            lacking = self.with_audio.gaps(self.rows) if self._is_heard else [self.rows]
            self._ledger.flag_rows(Check.NO_FIELDS, lacking)
            return
        if side == "target" and not any(each.is_codes for each in self.extracted.values()):
            detail = f"they have only {', '.join(self.extracted)}"
            self._ledger.flag_rows(Check.ANSWERS_WITHOUT_CODES, [self.rows], detail=detail)
        splits = {part: other for part, other in others.items() if side_of(part) == side}
        holders = {name: part for part, other in splits.items() for name in other.extracted}
        for name, holder in holders.items():
            if name not in self._declared:
                self._ledger.flag_rows(Check.SPLIT_LACKS_FIELD, [self.rows], name, f"{holder or 'the rest'} has it")

    def fallbacks(self) -> Iterator[str]:
        """In words, what training will do in place of a field that is absent."""
        are_codes = [provenance.is_codes for provenance in self.extracted.values()]
        noun = f"{self._part.name} samples".lstrip()

        def share(count: int) -> str:
            return f"{count:,} of {len(self.rows):,} {noun}"

        if self._is_heard:
            if self.trains_on_audio:
                yield f"{share(len(self.with_audio))} have no Whisper embeddings: computed on the fly"
            return
        is_answers = side_of(self._part.name) == "target"
        if is_answers and self._counts["untokenised"]:
            yield f"{share(self._counts['untokenised'])} have no text tokens: tokenised on the fly"
        if is_answers and any(are_codes) and self._counts["unaligned"]:
            yield f"{share(self._counts['unaligned'])} have no word alignments: interleaved at a fixed ratio"
        if any(are_codes) and not self._with_text:
            yield f"{share(len(self.rows))} have no text: only the audio can be trained on"
