"""Rows with messages, or with an instruction and an answer, from every kind of table to ``analyze``."""

import csv
import io
import json

import pytest
from lhotse import CutSet

from lhotse_ext import DataError, WhisperExtractor, WhisperExtractorConfig, analyze, extract, prepare
from tests.spoken import run
from tests.support import write_cuts, write_whisper

ASKED = [("a1", "Who speaks?", "Ann:\n  007"), ("a1", "How long?", "1.50"), ("a1", "How long?", "A second")]


def turns(question, answer, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, each, strict=True)) for each in zip(roles, (question, answer), strict=True)]


def jsonl(rows):
    return "\n".join(map(json.dumps, rows))


def as_csv(header, rows):
    text = io.StringIO()
    csv.writer(text).writerows([header, *rows])
    return text.getvalue()


def messages_of(corpus):
    assert not corpus.rejected and not any(cut.supervisions[0].text for cut in corpus.parts[""])
    return [cut.messages for cut in corpus.parts[""]]


SHARE_GPT = ("human", "gpt"), ("from", "value")
TABLES = {
    "messages": jsonl({"audio": f"{f}.wav", "messages": turns(q, a)} for f, q, a in ASKED),
    "ShareGPT": jsonl({"audios": [f"{f}.wav"], "conversations": turns(q, a, *SHARE_GPT)} for f, q, a in ASKED),
    "columns of turns": jsonl(
        {"audio": f"{f}.wav", "messages": {"role": ["user", "assistant"], "content": [q, a]}} for f, q, a in ASKED
    ),
    "Alpaca": jsonl(
        {"audio": f"{f}.wav", "task": "qa", "instruction": q, "input": "", "output": a} for f, q, a in ASKED
    ),
    "CSV": as_csv(["file", "question", "answer"], ASKED),
    "JSON in a cell": as_csv(["file", "messages"], [(f, json.dumps(turns(q, a))) for f, q, a in ASKED]),
    "pandas": as_csv(["file", "messages"], [(f, turns(q, a)) for f, q, a in ASKED]),
}


@pytest.mark.parametrize("form", TABLES)
def test_every_form_gives_the_same_conversations(read, form):
    assert messages_of(read(TABLES[form])) == [turns(question, answer) for _, question, answer in ASKED]


def test_messages_may_name_their_audio_themselves(read):
    content = [{"type": "text", "text": "Hear"}, {"type": "audio", "path": "wavs/a2.wav"}]
    corpus = read(jsonl([{"messages": turns(content, [{"type": "text", "text": "Noise."}]), "system": "Be brief."}]))
    assert messages_of(corpus) == [[{"role": "system", "content": "Be brief."}, *turns("Hear <audio>", "Noise.")]]
    assert list(corpus.parts[""].ids) == ["a2"]


def test_a_folder_with_a_history_and_no_transcripts(folder, tmp_path):
    row = {"file_name": "a1.wav", "query": "And?", "response": "No more.", "history": [["<audio> Who?", "Ann"]]}
    (folder / "metadata.jsonl").write_text(jsonl([row]))
    assert "user 'And?', assistant 'No more.'" in run("prepare", folder, tmp_path / "out")
    (cut,) = CutSet.from_file(tmp_path / "out/cuts.jsonl.gz")
    assert cut.messages == turns("<audio> Who?", "Ann") + turns("And?", "No more.")


def test_rows_that_cannot_be_learnt_are_rejected_by_name(read):
    good = {"audio": "a1.wav", "messages": turns("<audio> Who?", "The <audio> tag is text here.")}
    faults = {
        "2 recordings": [good | {"audio": ["a1.wav", "a2.wav"]}, good | {"messages": turns("<audio><audio>", "Two")}],
        "'audio2' holds audio too": [good | {"audio2": "a2.wav"}],
        "another file": [good | {"messages": turns([{"type": "audio", "path": "a2.wav"}], "Ann")}],
        "no answer": [good | {"messages": good["messages"][:1]}],
        "role 'tool'": [good | {"messages": turns("Who?", "Ann", ("user", "tool"))}],
        "is empty": [good | {"messages": turns("Who?", " ")}, good | {"messages": []}],
        "neither text": [good | {"messages": turns([{"type": "image"}], "Ann")}],
        "already used": [good],
    }
    corpus = read(jsonl([good, *(row for rows in faults.values() for row in rows)]))
    expected = [cause for cause, rows in faults.items() for _ in rows]
    assert len(corpus.parts[""]) == 1
    assert [cause in each.reason for cause, each in zip(expected, corpus.rejected, strict=True)] == [True] * 10


@pytest.mark.parametrize(
    ("question", "choices", "answer", "asked"),
    [
        ("Who?", ["Ann", "Bob"], "Bob", "Who?\nA. Ann\nB. Bob"),
        ("Ann or Bob?", ["Ann", "Bob"], "B", "Ann or Bob?\nA. Ann\nB. Bob"),
        ("How many?", [1, 2], 2, "How many?\nA. 1\nB. 2"),
        ("Who?", ["(A) Ann", "(B) Bob"], "(B) Bob", "Who?\n(A) Ann\n(B) Bob"),
        ("Who? (a) Ann (b) Bob", ["Ann", "Bob"], "b", "Who? (a) Ann (b) Bob"),
        ("Who?", "Ann / Bob", "Bob", "Who?\nAnn / Bob"),
        ("Who?", '["Ann", "Bob"]', "B", "Who?\nA. Ann\nB. Bob"),
        ("Who?", "['Ann', 'Bob']", "B", "Who?\nA. Ann\nB. Bob"),
        ("Who?", "['Ann' \"O'Neil\"\n 'Cy']", "B", "Who?\nA. Ann\nB. O'Neil\nC. Cy"),
        ("What?", "[music] or [speech]", "[music]", "What?\n[music] or [speech]"),
        ("Who?", ["A. Lincoln", "G. Bush"], "B", "Who?\nA. A. Lincoln\nB. G. Bush"),
        ("When?", ["1:30", "2:30"], "B", "When?\nA. 1:30\nB. 2:30"),
        ("Who?", ["A.Ann", "B.Bob"], "B", "Who?\nA.Ann\nB.Bob"),
        ("Who?", ["1. Ann", "2. Bob"], 2, "Who?\n1. Ann\n2. Bob"),
        ("Who?", ["Ann", "", "Cy", None], "C", "Who?\nA. Ann\nC. Cy"),
        ("Who? (A) Ann (B) Bob", ["(A) Ann", "(B) Bob"], "B", "Who? (A) Ann (B) Bob"),
        ("Who? A. Ann B. Bob", ["A", "B"], "B", "Who? A. Ann B. Bob"),
        ("Which?", [f"n{i}" for i in range(27)], "n3", "Which?" + "".join(f"\nn{i}" for i in range(27))),
    ],
)
def test_a_question_gets_its_choices(read, question, choices, answer, asked):
    row = {"audio": "a1.wav", "question": question, "choices": choices, "answer": answer}
    corpus = read(jsonl([row, row | {"question": "Which?", "choices": ["Ann", "Bob"], "answer": 1}]))
    assert [cut.messages for cut in corpus.parts[""]] == [turns(asked, str(answer))]
    assert "from 0 or from 1" in corpus.rejected[0].reason


@pytest.mark.parametrize(
    "choices",
    [
        {"choice_b": "Bob", "choice_a": "Ann", "choice_c": None},
        {"Option 1": "Ann", "Option 2": "Bob"},
        {"A": "Ann", "B": "Bob"},
        {"choices": {"A": "Ann", "B": "Bob"}},
        {"choices": {"text": ["Ann", "Bob"], "label": ["A", "B"]}},
    ],
)
def test_choices_may_be_in_several_columns(read, choices):
    row = {"audio": "a1.wav", "question": "Who?", "answer": "B"} | choices
    assert messages_of(read(jsonl([row]))) == [turns("Who?\nA. Ann\nB. Bob", "B")]


@pytest.mark.parametrize(
    ("question", "choices", "answer", "reason"),
    [
        ("Who?", ["Ann", "Bob"], 1.0, "from 0 or from 1"),
        ("Who?", "['Ann', 'Bob']", "1", "from 0 or from 1"),
        ("Who?", "Ann / Bob", 1, "from 0 or from 1"),
        ("Who?", ["(A) Ann", "(B) Bob"], 1, "from 0 or from 1"),
        ("Who? A. Ann B. Bob", ["Ann", "Bob"], 1, "from 0 or from 1"),
        ("Who?", ["Ann", "Bob"], "D", "not among the choices"),
        ("Who?", [{"text": "Ann"}, {"text": "Bob"}], "B", "not plain texts"),
    ],
)
def test_an_answer_that_names_no_choice_costs_its_row(read, question, choices, answer, reason):
    good = {"audio": "a1.wav", "question": "Which?", "choices": ["Ann", "Bob"], "answer": "B"}
    corpus = read(jsonl([good, good | {"question": question, "choices": choices, "answer": answer}]))
    assert [reason in each.reason for each in corpus.rejected] == [True]


def test_columns_are_named_where_there_is_doubt(read):
    table = "file,prompt,question,answer\na1,Listen well.,Who speaks?,Ann\n"
    with pytest.raises(DataError, match="--column instruction="):
        read(table)
    assert messages_of(read(table, columns={"instruction": "question"})) == [turns("Who speaks?", "Ann")]
    named = read("file,Frage,text\na1,Wer?,Ann\n", columns={"instruction": "Frage", "answer": "text"})
    assert messages_of(named) == [turns("Wer?", "Ann")]


def test_a_transcript_is_no_instruction(read):
    (cut,) = read("question_audio,question,answer\na1.wav,Why is it blue?,Scattering.\n").parts[""]
    assert (cut.supervisions[0].text, cut.messages) == ("Why is it blue?", turns("<audio>", "Scattering."))
    (cut,) = read("file,text,conversation,answer\na1,Hello,c17,cat\n").parts[""]
    assert cut.custom == {"conversation": "c17", "answer": "cat"}


@pytest.mark.parametrize("storage", ["table", "parquet", "parquet with lists"])
def test_a_shared_recording_is_extracted_once_and_is_no_duplicate_but_may_leak(tmp_path, monkeypatch, storage):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    write_cuts(tmp_path / "audio", [1.5, 1.6, 1.7], 16000)
    write_whisper(tmp_path / "whisper")

    def audio(number):
        path = tmp_path / f"audio/clip{number}.wav"
        packed = {"bytes": path.read_bytes(), "path": path.name}
        return str(path) if storage == "table" else packed if storage == "parquet" else [packed]

    def analysed(name, **splits):
        (tmp_path / name).mkdir()
        for split, numbers in splits.items():
            rows = [{"audio": audio(n), "messages": turns(q, a)} for _, q, a in ASKED for n in numbers]
            if storage == "table":
                (tmp_path / name / f"{split}.jsonl").write_text(jsonl(rows))
            else:
                parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / name / f"{split}-00000-of-00001.parquet")
        corpus = prepare(tmp_path / name, tmp_path / f"{name}-cuts")
        whisper = WhisperExtractor(WhisperExtractorConfig(str(tmp_path / "whisper"), backend="torch"))
        extract(corpus.parts, {"whisper": whisper}, tmp_path / f"{name}-out")
        assert len(CutSet.from_file(tmp_path / f"{name}-out/cuts_train.jsonl.gz").to_eager()) == 6
        return analyze(tmp_path / f"{name}-out", audio=storage == "table").findings

    encoded, encode = [], WhisperExtractor._encode
    monkeypatch.setattr(WhisperExtractor, "_encode", lambda *call: encoded.extend(call[1]) or encode(*call))
    assert analysed("sound", train=[0, 1], test=[2]) == [] and len(encoded) == 3
    leaks = [each for each in analysed("leaky", train=[0, 1], test=[1]) if each.severity == "error"]
    assert [(each.check, each.count) for each in leaks if each.part == "train"] == [("leaked_recording", 3)]
