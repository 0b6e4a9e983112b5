"""Transcripts that do not fit, and fields that a split or an answer lacks."""

import numpy as np
import pytest
from lhotse import SupervisionSegment
from lhotse.supervision import AlignmentItem

from lhotse_ext.analysis import analyze
from lhotse_ext.analysis.checks.transcripts import count_spoken
from tests.analysis import kit
from tests.analysis.kit import found, store
from tests.analysis.spoken_kit import write_parts

EVERY_ID = [f"c{i}" for i in range(kit.COUNT)]


def saying(drafts, text, prefix="c"):
    plain = {"text": text, "words": None, "text_tokens": None}
    return [draft | plain | {"id": f"{prefix}{index}"} for index, draft in enumerate(drafts)]


def test_far_too_much_or_too_little_text_and_the_worst_comes_first(drafts, tmp_path):
    drafts = saying(drafts, kit.TEXT)
    drafts[1]["text"], drafts[4]["text"] = "Oh.", "word " * 105
    report = analyze(store(drafts, tmp_path), quick=True)
    assert found(report) == {"speaking_rate": ("warning", ["c4", "c1"])} and report.ready
    assert report.findings[0].cases[0]["value"] == 420 / 2.5 and "168.0 letters a second" in str(report)
    assert found(analyze(store(drafts, tmp_path), thresholds={"speaking_rate": 10})) == {
        "speaking_rate": ("warning", ["c4"])
    }


def test_each_script_has_its_own_rate(drafts, tmp_path):
    english, chinese = saying(drafts, kit.TEXT), saying(kit.drafts(1), "今天的天气真的很好。", "zh")
    chinese[2]["text"] *= 4  # As many letters a second as English has.
    report = analyze(store([*english, *chinese], tmp_path / "mixed"))
    assert found(report) == {"speaking_rate": ("warning", ["zh2"])} and "median for Han" in report.findings[0].detail
    for index, expected in ((0, {}), (2, found(report))):  # One clip of a script has no median to go by.
        assert found(analyze(store([*english, chinese[index]], tmp_path / str(index)))) == expected


def test_a_slow_corpus_is_judged_by_its_own_rate(drafts, tmp_path):
    assert analyze(store(saying(drafts, "Yes"), tmp_path)).findings == []


def test_only_the_transcribed_part_of_a_cut_counts(drafts, tmp_path):
    cuts = store(saying(drafts, kit.TEXT), tmp_path)
    cuts[5].supervisions[0].text, cuts[5].supervisions[0].duration = "Oh.", 0.3
    assert analyze(cuts).findings == []


@pytest.mark.parametrize(
    ("text", "script", "letters"),
    [
        ("It's fine.", "Latin", 7),
        ("Cafe\u0301 là", "Latin", 6),
        ("in 1455", "Latin", 2 + 4 * 13 / 3.5),
        ("Привет, мир", "Cyrillic", 9),
        ("我用 iPhone 打电话", "Han", 5 + 6 * 4.5 / 13),
        ("東京大学です", "Kana", 2 + 4 * 7.5 / 4.5),
        ("안녕하세요", "Hangul", 5),
        ("नमस्ते", "Devanagari", 6),
        ("42", "Digit", 2),
    ],
)
def test_letters_are_weighed_by_their_script(text, script, letters):
    assert count_spoken(text) == (script, pytest.approx(letters))


def test_low_alignment_scores(drafts, tmp_path):
    for draft, score in zip(drafts, [0.97, 0.4, 0.01, None, -53.0, 0.7], strict=True):
        draft["words"] = [word._replace(score=score) for word in draft["words"]]
    cuts = store(drafts, tmp_path)
    assert found(analyze(cuts)) == {
        "transcript_mismatch": ("warning", ["c2", "c1"]),
        "added_words": ("warning", ["c2"]),
    }
    assert analyze(cuts, thresholds={"transcript_mismatch": 0.9}).findings[0].ids == ["c2", "c1", "c5"]


def test_words_that_are_not_said_show_in_two_low_scores_or_in_too_little_time(drafts, tmp_path):
    for draft, scores in zip(drafts, [(1, 0, 0, 1, 1), (1, 0, 1, 0, 1)], strict=False):
        draft["words"] = [
            word._replace(score=0.01 + 0.99 * score) for word, score in zip(draft["words"], scores, strict=True)
        ]
    drafts[2]["words"] = [word._replace(duration=0.02 * len(word.symbol)) for word in drafts[2]["words"]]
    drafts[2] |= {"text": f"{kit.TEXT} Yes.", "words": [*drafts[2]["words"], AlignmentItem("Yes.", 11.8, 0.4)]}
    [finding] = analyze(store(drafts, tmp_path)).findings
    assert (finding.check, finding.ids) == ("added_words", ["c0", "c2"]) and '"scatters blue"' in finding.detail


def test_low_scores_count_for_more_where_the_other_words_are_clear(drafts, tmp_path):
    for draft, usual in zip(drafts, (1, 0.9), strict=False):
        scores = (usual, usual, usual, 0.3, 0.1)
        draft["words"] = [word._replace(score=score) for word, score in zip(draft["words"], scores, strict=True)]
    assert found(analyze(store(drafts, tmp_path))) == {"added_words": ("warning", ["c0"])}


def test_a_cut_of_four_minutes_is_not_ready(drafts, tmp_path):
    random = np.random.default_rng(0)
    drafts[3] |= {"duration": 240, "text": None, "text_tokens": None, "words": []}
    drafts[3]["arrays"]["snac"] = random.integers(4096, size=(2813, 7), dtype=np.int16)
    cuts = store(only(drafts, "snac"), tmp_path / "arrays")
    report = analyze(cuts, write_clean=tmp_path / "clean")
    [error] = report.errors
    assert (error.check, error.ids) == ("too_long", ["c3"]) and "lhotse-ext segment" in error.remedy
    assert list(report.written.values()) == [5] and analyze(cuts, thresholds={"too_long": 300}).ready


def test_speakers_their_hours_and_those_that_splits_share(drafts, tmp_path):
    train, dev = store(drafts, tmp_path / "a"), store(kit.drafts(1), tmp_path / "b")
    for cut, name in zip([*train, *dev], ["ann", "ann", "<bo>", None, "cy", "cy", "<bo>", *["di"] * 5], strict=True):
        cut.supervisions[0].speaker = name
    train[0].supervisions.append(SupervisionSegment("other", "c0", 1.5, 0.5, speaker="<bo>"))
    write_parts(tmp_path, train=train, dev=dev)
    report = analyze(tmp_path)
    speakers = report.to_dict()["parts"]["train"]["speakers"]
    hours = {each["name"]: 3600 * each["hours"] for each in speakers["longest"]}
    assert list(hours) == ["cy", "ann", "<bo>"] and hours == pytest.approx({"cy": 5.125, "ann": 4.125, "<bo>": 2.75})
    assert speakers["unnamed_samples"] == 1 and speakers["shared"]["dev"]["names"] == ["<bo>"]
    assert "also in train     1, with 2.00 s here: <bo>" in str(report) and report.ready
    report.write_html(tmp_path / "report.html")
    assert "2.75 s here: &lt;bo&gt;" in (tmp_path / "report.html").read_text()


def only(drafts, name):
    return [draft | {"arrays": {name: draft["arrays"][name]}} for draft in drafts]


def test_a_split_that_lacks_a_field_of_another(drafts, tmp_path):
    write_parts(
        tmp_path, train=store(drafts, tmp_path / "a"), dev=store(only(kit.drafts(1), "whisper"), tmp_path / "b")
    )
    [finding] = analyze(tmp_path).findings
    assert (finding.check, finding.part, finding.field, finding.ids) == ("split_lacks_field", "dev", "snac", EVERY_ID)
    assert finding.severity == "error" and finding.detail == "train has it"


def test_answers_without_codes(drafts, tmp_path):
    questions, answers = (store(only(kit.drafts(seed), "whisper"), tmp_path / str(seed)) for seed in (0, 1))
    assert found(analyze(questions, answers)) == {"answers_without_codes": ("error", EVERY_ID)}
