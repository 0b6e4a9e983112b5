"""The report in words, as both the terminal and the page show it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from lhotse_ext.faults.catalogue import SEVERITIES
from lhotse_ext.faults.models import WHISPER, WHISPER_WIDTHS
from lhotse_ext.terminal import printable

Json = Mapping[str, Any]
Lines = Iterator[tuple[str, str]]

_SHOWN_SPEAKERS = 8
_LINE_BREAKS = re.compile("[\t\n\u2028\u2029]")


def visible(text: str) -> str:
    """``text`` on one line, with whatever would steer a terminal or reorder the line spelled out."""
    return _LINE_BREAKS.sub(lambda found: ascii(found[0])[1:-1], printable(text))


def verdict(report: Json) -> str:
    counts = Counter(finding["severity"] for finding in report["findings"])
    word = "READY AS FAR AS CHECKED" if report["left_out"] else "READY"
    if not report["ready"]:
        word = "NOT READY"
    return f"{word}: " + ", ".join(plural(counts[severity], severity) for severity in SEVERITIES[:2])


def consequences(report: Json) -> Lines:
    """The lines beside the verdict: what training falls back on, what was not checked and what was written."""
    yield from (("Falls back", line) for line in report["fallbacks"])
    yield from (("Not checked", line) for line in report["left_out"])
    if report["recordings_read"] is False:
        yield "Not read", "the recordings. Pass --audio to check them for damage, silence, noise and altered copies"
    if report["written"] == {}:
        yield "Clean copy", "not written: no sample is sound, or a file is damaged"
    for path, count in (report["written"] or {}).items():
        yield "Clean copy", f"{plural(count, 'sample')} in {path}"


def where(finding: Json) -> str:
    """Say where a finding is, as in ``3 samples, target snac``."""
    count = plural(finding["count"], "sample") if finding["count"] else ""
    return ", ".join(filter(None, [count, f"{finding['part']} {finding['field']}".strip()]))


def evidence(finding: Json, most_ids: int) -> Lines:
    if ids := finding["ids"][:most_ids]:
        yield "ids", _and_more(ids, finding["count"])
    if finding["detail"]:
        label = "worst" if finding["cases"] and finding["cases"][0]["value"] is not None else "first"
        yield label if finding["count"] > 1 else "found", finding["detail"]
    yield "remedy", finding["remedy"]


def sections(part: Json) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """A part's sections that have anything to say: a title, and labelled lines."""
    every = [("Fields", _fields(part))]
    every += [(f"Values: {field}", _values(each)) for field, each in part["values"].items()]
    every += [(f"Codes: {field}", _codes(each)) for field, each in part["codes"].items()]
    every += [("Speakers", _speakers(part["speakers"]))]
    every += [("Recordings", _recordings(part["recordings"])), ("Text", _text(part["text"]))]
    every += [("Speaking", _speaking(part["speaking"])), ("Alignments", _alignments(part["alignments"]))]
    every += [("Across fields", _across(part["across"]))]
    return ((title, found) for title, lines in every if (found := list(lines)))


def part_title(name: str, part: Json) -> str:
    total = f", {duration(part['seconds']['total'])}" if part["seconds"] else ""
    return f"{name or 'Dataset'}: {plural(part['samples'], 'sample')}{total}"


def example(sample: Json) -> Lines:
    if sample["text"]:
        tokens = f" ({plural(sample['text_tokens'], 'token')})" if sample["text_tokens"] else ""
        yield "text", shortened(sample["text"], len(sample["text"])) + tokens
    for name, field in sample["fields"].items():
        first = " ".join(
            "NaN/inf" if x is None else f"{x:.3g}" if isinstance(x, float) else str(x) for x in field["first"]
        )
        yield name, f"{field['dtype']} {tuple(field['shape'])}: {first} ..."


def size(report: Json) -> str:
    found = report["size"]
    if not found["files"]:
        return "nothing on disk"
    total = f"{_bytes(found['bytes'])} in {plural(found['files'], 'file')}"
    if not report["samples"]:
        return total
    if found["bytes_per_sample"] is None:
        return f"{total}, which also hold samples that were not read"
    return f"{total}, {_bytes(found['bytes_per_sample'])} a sample"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    return f"{seconds / 3600:,.2f} h" if seconds >= 3600 else f"{seconds:,.2f} s"


def _fields(part: Json) -> Lines:
    absent = []
    for name, field in sorted(part["fields"].items(), key=lambda item: not item[1]["required"]):
        if field["required"] or field["usable"]:
            each = f", {_bytes(field['bytes'] / field['usable'])} a sample" if field["bytes"] else ""
            need = "required" if field["required"] else "optional"
            yield name, f"{field['usable']:,} of {part['samples']:,}, {need}{each}"
        else:
            absent.append(name)
    if absent:
        yield "absent", f"{', '.join(absent)} (optional)"
    yield from _spread("seconds", part["seconds"], ",.2f")


def _model(found: Json) -> Lines:
    models = [f"{name} (width {width})" if width else name for name, width in found["models"].items()]
    if models:
        yield "model", ", ".join(models)
    elif found["extractor"] == WHISPER.extractor:
        fitting = " and ".join(name for name, width in WHISPER_WIDTHS.items() if str(width) in found["widths"])
        yield "model", f"not recorded; the width is that of Whisper {fitting}" if fitting else "not recorded"
    elif found["extractor"]:
        yield "extractor", str(found["extractor"])


def _values(found: Json) -> Lines:
    yield from _model(found)
    yield "form", f"{_shares(found['dtypes'])}, width {_shares(found['widths'])}"
    yield from _spread("frames", found["frames"])
    if found["values"]:
        yield "values", ", ".join(f"{name} {value:.4g}" for name, value in found["values"].items())
    yield ("samples with", "NaN {nan:,}, infinity {infinity:,}, near-constant values {near_constant:,}".format(**found))


def _codes(found: Json) -> Lines:
    yield from _model(found)
    frames = f"{found['frames']['total']:,} frames of {found['slots']}"
    yield "tokens", f"{found['tokens']:,} in {frames}, which hold {duration(found['seconds'])}"
    yield from _spread("frames", found["frames"])
    span = "" if found["min"] is None else f", from {found['min']} to {found['max']}"
    yield "form", f"{found['raw_samples']:,} raw and {found['offset_samples']:,} offset samples{span}"
    misplaced = f"{found['wrong_slot']:,} in a wrong slot, " if found["offset_samples"] else ""
    yield (
        "bad tokens",
        f"{misplaced}{found['out_of_range']:,} out of range, {plural(found['partial_frames'], 'partial frame')}",
    )
    for level, use in enumerate(found["levels"]):
        if use["tokens"]:
            used = f"{use['used']:,} of {use['codes']:,} codes ({use['used'] / use['codes']:.0%})"
            yield f"level {level}", f"{used} in {use['tokens']:,} tokens, perplexity {use['perplexity']:,.1f}"


def _speakers(found: Json) -> Lines:
    if not found["count"]:
        return
    unnamed = f"; none is named in {plural(found['unnamed_samples'], 'sample')}" if found["unnamed_samples"] else ""
    yield "speakers", f"{found['count']:,}{unnamed}"
    times = [f"{each['name']} {duration(3600 * each['hours'])}" for each in found["longest"][:_SHOWN_SPEAKERS]]
    yield "heard for", _and_more(times, found["count"])
    for split, shared in found["shared"].items():
        names = _and_more(shared["names"][:_SHOWN_SPEAKERS], shared["count"])
        here = f"{shared['count']:,}, with {duration(3600 * shared['hours'])} here: {names}"
        yield f"also in {split or 'the rest'}", here if shared["count"] else "none"


def _and_more(shown: list[str], count: int) -> str:
    return ", ".join(shown) + (f" and {count - len(shown):,} more" if count > len(shown) else "")


def _recordings(found: Json | None) -> Lines:
    if found is None:
        return
    counts = {"read": "read", "unreadable": "unreadable", "absent": "samples have none and were passed over"}
    yield "recordings", ", ".join(f"{found[key]:,} {words}" for key, words in counts.items() if found[key]) or "none"
    yield from _spread("level, dB", found["level_db"], ".0f")
    yield from _spread("signal/noise, dB", found["snr_db"], ".0f")
    yield from _spread("silence before, s", found["leading_silence"], ".2f")
    yield from _spread("silence after, s", found["trailing_silence"], ".2f")


def _speaking(found: Json) -> Lines:
    for script, rates in found["rates"].items():
        yield from _spread(f"{script} letters/s", rates["letters_per_second"], ".1f")
    yield from _spread("alignment score", found["scores"], ".2f")


def _text(found: Json) -> Lines:
    for name in ("characters", "words", "tokens"):
        yield from _spread(name, found[name])
    if found["unspaced"]:
        yield ("no spaces", f"in {plural(found['unspaced'], 'sample')}, each letter of such a script counts as a word")
    for name, each in found["examples"].items():
        yield name, f"{each['id']}: {shortened(each['text'], each['characters'])}"


def _alignments(found: Json | None) -> Lines:
    if found and found["words"]:
        yield from _spread("words", found["words"])
        yield from _spread("tokens", found["tokens"])
        yield from _spread("coverage", found["coverage"], ".0%")
        gaps = found["gaps"]
        yield "gaps", "{count:,}, median {median:.2f} s, longest {max:.2f} s".format(**gaps) if gaps else "0"
        yield "overlaps", f"{found['overlaps']:,}"


def _across(found: Json | None) -> Lines:
    labels = ("characters/token", "aligned/written", "last word/audio", "frames/audio")
    for label, ratios in zip(labels, (found or {}).values(), strict=False):
        yield from _spread(label, ratios, ".2f")


def _spread(label: str, found: Json | None, form: str = ",.0f") -> Lines:
    if found and found["min"] == found["max"]:
        yield label, f"{found['min']:{form}}"
    elif found:
        yield (label, "  ".join(f"{key} {found[key]:{form}}" for key in ("min", "p5", "median", "p95", "max", "mean")))


def _shares(counts: Mapping[str, int]) -> str:
    return " and ".join(f"{name} ({count:,})" if len(counts) > 1 else name for name, count in counts.items())


def shortened(text: str, length: int, most: int = 200) -> str:
    return text if length <= most else f"{text[:most]}... ({length:,} characters)"


def _bytes(count: float) -> str:
    unit = min(4, (len(str(int(count))) - 1) // 3)
    return f"{count / 1000**unit:.{1 if unit else 0}f} {['B', 'kB', 'MB', 'GB', 'TB'][unit]}"
