"""What must be true of any corpus, tried with spellings and layouts that no reader knows, and with sound corpora."""

import json

import pytest

from lhotse_ext.corpora import CorpusOptions, prepare, read_corpus
from lhotse_ext.errors import DataError

LINES = [(0, 3, "zero one two"), (3, 6, "three four five"), (6, 9, "six seven eight")]


@pytest.fixture
def talk(folder, write_audio, read):
    """Read a table about ``talk.wav``, which has a row made from ``row`` for each of the lines."""
    write_audio(folder / "talk.wav", seconds=9)

    def talk(header, row, **options):
        rows = [
            row.format(a=a, b=b, text=text, ms=1000 * a, end_ms=1000 * b, n=8000 * a, m=8000 * b)
            for a, b, text in LINES
        ]
        return read("\n".join([header, *rows]), **options)

    return talk


def spans(corpus, part=""):
    return [(cut.start, cut.end, cut.supervisions[0].text) for cut in corpus.parts[part]]


@pytest.mark.parametrize(
    ("names", "times"),
    [
        ("begin_time,end_time", "{a}.0,{b}.0"),
        ("start,stop", "{a},{b}"),
        ("from,to", "{a},{b}"),
        ("start_sec,end_sec", "{a},{b}"),
        ("from_sec,to_sec", "{a},{b}"),
        ("from_ms,to_ms", "{ms},{end_ms}"),
        ("start_ms,end_ms", "{ms},{end_ms}"),
        ("Start (s),End (s)", "{a},{b}"),
        ("segmentStartMillis,segmentEndMillis", "{ms},{end_ms}"),
        ("onset,offset", "{a},{b}"),
        ("tmin,tmax", "0:0{a},0:0{b}"),
        ("start_sample,end_sample", "{n},{m}"),
        ("offset_ms,duration_ms", "{ms},3000"),
        ("start,length", "{a},3"),
    ],
)
def test_times_by_their_many_names(talk, names, times):
    corpus = talk(f"audio,{names},text", f"talk.wav,{times},{{text}}")
    assert (spans(corpus), corpus.rejected) == (LINES, [])
    assert [cut.id for cut in corpus.parts[""]] == ["talk", "talk-00003000", "talk-00006000"]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("audio,anfang,ende,text", "talk.wav,{a},{b},{text}"),
        ("id,audio,debut,fin,text", "u{a},talk.wav,{a}.0,{b}.0,{text}"),
        ("id,audio,debut,fin,text,speaker", "u{a},talk.wav,{a}.0,{b}.0,{text},s{a}"),
        ("audio,start,ende,text,speaker", "talk.wav,{a},{b},{text},s{a}"),
        ("audio,anfang,end,text", "talk.wav,{a},{b},{text}"),
        ("audio,start,dauer,text,speaker", "talk.wav,{a},3,{text},s{a}"),
        ("audio,wann,text", "talk.wav,{a},{text}"),
        ("audio,wann,text,speaker", "talk.wav,0:0{a} - 0:0{b},{text},s{a}"),
        ("audio,start_frame,end_frame,text", "talk.wav,{a}00,{b}00,{text}"),
        ("audio,position,text,note", "talk.wav,{a}s,{text},x"),
        ("audio,time,speaker,text", "talk.wav,00:00:0{a},s{a},{text}"),
        ("audio,pos,len,speaker,text", "talk.wav,{a},3,s{a},{text}"),
        ("audio,orig_start,orig_end,speaker,text", "talk.wav,{a},{b},s{a},{text}"),
        ("id,audio,wann,text,translation", "u{a},talk.wav,{a}s,{text},this is line {a}"),
        ("audio,end,duration,text", "talk.wav,{b},3,{text}"),
        ("", "talk.wav|{a}.0|{b}.0|{text}"),
        ("", '{{"audio": "talk.wav", "timestamp": [{a}, {b}], "text": "{text}"}}'),
    ],
)
def test_times_that_are_not_understood_are_refused(talk, header, row):
    with pytest.raises(DataError, match="--column start="):
        talk(header, row)


def test_naming_the_times_settles_it(talk):
    columns = {"start": "anfang", "end": "ende"}
    assert spans(talk("audio,anfang,ende,text", "talk.wav,{a},{b},{text}", columns=columns)) == LINES


@pytest.mark.parametrize("names", ["word_start,word_end", "von,bis", "start,bis"])
def test_unknown_times_are_refused_with_one_row_for_each_file_too(read, folder, write_audio, names):
    for name in "xy":
        write_audio(folder / f"{name}.wav", seconds=9)
    table = f"audio,{names},text\nx,0.2,3.6,Hi\ny,4.1,6.9,Ho\n"
    with pytest.raises(DataError, match="--column start="):
        read(table)
    assert spans(read(table, columns={"start": None, "end": None})) == [(0, 9, "Hi"), (0, 9, "Ho")]


def test_what_tells_the_rows_of_one_recording_apart_is_not_guessed(talk):
    table = "file,Anweisung,text", "talk,Write down part {a},{text}"
    with pytest.raises(DataError, match=r"'Anweisung'.*instruction"):
        talk(*table)
    assert len(talk(*table, columns={"instruction": "Anweisung"}).parts[""]) == 3


@pytest.mark.parametrize(("times", "unit"), [("{ms},{end_ms}", "ms"), ("{n},{m}", "samples")])
def test_times_in_an_unnamed_unit(talk, times, unit):
    with pytest.raises(DataError, match="--time-unit"):
        talk("audio,start,stop,text", f"talk.wav,{times},{{text}}")
    assert spans(talk("audio,start,stop,text", f"talk.wav,{times},{{text}}", time_unit=unit)) == LINES


def test_times_that_say_where_a_clip_was_cut_from(read):
    corpus = read("audio,begin_time,end_time,text\na1,0,1,Hi\na2,61.5,62.5,Ho\n")
    assert [(cut.id, cut.start, cut.duration) for cut in corpus.parts[""]] == [("a1", 0, 1), ("a2", 0, 1)]
    assert corpus.parts[""]["a2"].custom == {"original_start": 61.5, "original_end": 62.5}


def test_neither_of_two_transcripts_is_trusted(read, column, folder, tmp_path):
    corpus = read("id,file,text\nx,a1,One thing\ny,a2,Fine\nz,a1,Another\nv,a3,The same.\nw,a3,the same\n")
    assert list(column(corpus)) == ["y", "v", "w"]
    assert [(each.id, "different transcript" in each.reason) for each in corpus.rejected] == [("x", True), ("z", True)]
    written = prepare(folder / "table.csv", tmp_path / "out")
    assert (column(written), written.rejected) == (column(corpus), corpus.rejected)


def test_one_speaker_says_one_thing_at_a_time(talk, read):
    rows = ["0,4,ann,good morning everyone", "1,4,ann,something quite unlike", "6,9,ann,and so goodbye"]
    corpus = read("\n".join(["file,start,end,speaker,text", *(f"talk,{row}" for row in rows)]))
    assert (spans(corpus), len(corpus.rejected)) == ([(6, 9, "and so goodbye")], 2)


def test_kaldi_passes_the_same_gate(lay_out, column):
    files = {"wav.scp": "u1 a.wav\nu2 a.wav\nu3 b.wav\n", "text": "u1 one\nu2 two\nu3 three <PERIOD>\n"}
    assert column(read_corpus(lay_out(files | {"a.wav": None, "b.wav": None}))) == {"u3": "three."}


@pytest.mark.parametrize(
    "table",
    [
        "file,start,end,speaker,text\ntalk,0,5,ann,As I was saying\ntalk,0,2,bob,Sorry\ntalk,0,5,cy,No wait",
        "file,start,end,text\ntalk,0,5,As I was saying\ntalk,1,2,Mhm\ntalk,4,9,Let me finish",
        "file,start,end,speaker,text\ntalk,0,3.2,ann,So far\ntalk,2.8,6.2,ann,And further\ntalk,5.8,9,ann,The end",
        "file,start,end,speaker,text\ntalk,0,3,ann,zero one two\ntalk,1,4,ann,one two three\ntalk,2,3,ann,two",
        "id,file,speaker,text\ns1,a1,ann,The same words\ns1,a2,ann,The same words\ns1,a3,ann,The same words",
        "a1|The same words\na2|The same words\na3|The same words",
        "file,mic,speaker,text\na1,1,ann,Near and far\na2,2,ann,Near and far\na3,1,ann,Only near",
        "file,speaker,text\ntalk,ann,One voice\ntalk,bob,Mixed with another\na1,ann,Alone",
        "file,language,text\ntalk,en,Good morning\ntalk,de,Guten Morgen\ntalk,fr,Bonjour",
        "file,instruction,text,score\ntalk,Transcribe,zero one,1\ntalk,Count,nine,2\ntalk,Who,Ann,3",
        "file,start,end,speaker,text\ntalk,0,5,ann,As I was saying\ntalk,4.6,5,ann,uh\ntalk,5,9,ann,it is late",
        "audio,question,answer\ntalk,Who speaks?,Ann does.\ntalk,How long?,Nine seconds.\ntalk,Why?,To count.",
        "\n".join(json.dumps({"audio": "talk.wav", "messages": [{"role": "user", "content": n}]}) for n in "ABC"),
        "file,text,ovrl,sig,up,down\na1,One,0.2,0.5,0,1\na2,Two,0.3,0.6,1,2\na3,Three,0.1,0.9,0,3",
        "file,text,ovrl,sig,start_year,end_year\ntalk,One,3.1,3.5,1990,1999\na2,Two,,,1991,2001\na3,Three,,,1,2",
    ],
    ids=[
        "meeting",
        "meeting without speakers",
        "padded segments",
        "sliding windows",
        "takes that share the sentence's id",
        "takes",
        "two microphones",
        "mixture",
        "translations",
        "instructions",
        "interjection",
        "questions",
        "conversations",
        "scores",
        "years",
    ],
)
def test_real_corpora_pass(talk, read, table):
    corpus = read(table)
    assert (len({cut.id for cut in corpus.parts[""]}), corpus.rejected) == (3, [])


def test_a_repeated_row_is_one_cut(read):
    corpus = read("file,task,text\na1,asr,Hi\na1,qa,Ann\na1,asr,Hi\na1,qa,Ann\n")
    assert [cut.task for cut in corpus.parts[""]] == ["asr", "qa"]
    assert ["already used" in each.reason for each in corpus.rejected] == [True, True]


def listed(*paths, extra=""):
    return dict.fromkeys(paths) | {"metadata.csv": f"file,text{extra}\n" + "".join(f"{p},Hi\n" for p in paths)}


def sidecars(*stems):
    return {name: text for audio, txt in stems for name, text in ((f"{audio}.wav", None), (f"{txt}.txt", "Hi"))}


@pytest.mark.parametrize(
    "files",
    [
        listed("data/train/a.wav", "data/test/a.wav"),
        listed("a.wav", "b.wav") | {"lj_train.txt": "file,text\na.wav,Hi", "lj_test.txt": "file,text\nb.wav,Hi"},
        listed("wavs/train_001.wav", "wavs/Test-b7.wav"),
        sidecars(("train1", "train1"), ("test1", "test1")),
        listed("a.wav", "b.wav")
        | {f"splits/{s}.csv": f"file,text\n{n}.wav,Hi" for s, n in (("train", "a"), ("test", "b"))},
        listed("a.wav", "b.wav")
        | {"train.csv": "file,text\na.wav,Hi", "test.csv": "file,text\nb.wav,Hi"}
        | {"splits/train.txt": "a", "splits/test.txt": "b"},
        listed("x/a.wav", "x/b.wav")
        | {"splits/train.csv": "file,text\nx/a.wav,Hi", "splits/test.csv": "file,text\nx/b.wav,Hi"},
        listed("en/Training/ann/a.wav", "en/Testing/bob/a.wav"),
        sidecars(("audio/train/a", "txt/train/a"), ("audio/test/a", "txt/test/a")),
        sidecars(("data/train/a", "data/train/a"), ("data/test/a", "data/test/a")),
        sidecars(("train/a", "train/a"), ("test/a", "test/a")),
        listed("a.wav", "b.wav") | {"train.csv": "file,text\na.wav,Hi", "test.csv": "file,text\nb.wav,Hi"},
        {"train/a.wav": None, "test/b.wav": None, "wav.scp": "a train/a.wav\nb test/b.wav", "text": "a Hi\nb Hi"},
    ],
)
def test_splits_are_parts_until_told(lay_out, files):
    root = lay_out(files)
    assert {part: len(cuts) for part, cuts in read_corpus(root).parts.items()} == {"train": 1, "test": 1}
    together = read_corpus(root, CorpusOptions(split_by_folder=False))
    assert {part: len(cuts) for part, cuts in together.parts.items()} == {"": 2}


@pytest.mark.parametrize(
    "files",
    [
        listed("wavs/a.wav", "test/b.wav"),
        listed(*(f"train_{number}.wav" for number in range(4)), "test_1.wav", "x.wav"),
        listed("ann/a.wav", "bob/a.wav", "cy/a.wav", "test/a.wav"),
        listed("a.wav", "b.wav") | {"test.csv": "file,text\nb.wav,Hi"},
        {"train.csv": "train/a.wav|Hi there\ntest/a.wav|Hi there", "dev.csv": "b.wav|Hi there"}
        | dict.fromkeys(["train/a.wav", "test/a.wav", "b.wav"]),
    ],
)
def test_splits_that_cannot_be_parts_are_refused(lay_out, files):
    with pytest.raises(DataError, match="--no-split-by-folder"):
        read_corpus(lay_out(files))
    assert read_corpus(lay_out(files), CorpusOptions(split_by_folder=False)).rejected == []


@pytest.mark.parametrize(
    "files",
    [
        listed("train_1.wav", "test_1.wav", "bus_1.wav"),
        listed("train_whistle.wav", "test_tone.wav"),
        listed("train-clean-100/a.wav", "train-other-500/a.wav"),
        listed(
            "books/night_train/a.wav",
            "books/emma/a.wav",
            "books/the_test_of_time/a.wav",
            "books/kim/a.wav",
            "books/she/a.wav",
        ),
        listed("ann/a.wav", "val/a.wav", "dev/a.wav", "bob/a.wav", "cy/a.wav"),
        listed("a.wav") | {"test_results.csv": "wer\n1", "train_log.txt": "Started", "test_log.txt": "Ended"},
    ],
)
def test_what_only_sounds_like_splits_is_one_part(lay_out, files):
    assert list(read_corpus(lay_out(files)).parts) == [""]


def test_names_of_two_held_out_splits_are_parts(lay_out):
    assert list(read_corpus(lay_out(listed("dev_1.wav", "test_1.wav"))).parts) == ["dev", "test"]


def test_a_lone_held_out_folder_is_recorded_whatever_the_clips_are_called(lay_out):
    parts = read_corpus(lay_out(listed("test/train_1.wav", "test/test_1.wav"))).parts
    assert {part: [cut.held_out_split for cut in cuts] for part, cuts in parts.items()} == {"": ["test", "test"]}


@pytest.mark.parametrize("names", [("trainset", "testset"), ("TrainData", "TestData"), ("train960", "eval92")])
def test_other_spellings_of_splits(lay_out, names):
    assert list(read_corpus(lay_out(listed(*(f"{name}/a.wav" for name in names)))).parts) == list(map(str.lower, names))


@pytest.mark.parametrize("name", ["partition", "Teilmenge", "set"])
def test_a_column_of_splits_is_known_by_its_values(read, name):
    table = f"file,text,{name}\na1,One,TRAIN\na2,Two,test\na3,Three,holdout\n"
    assert list(read(table).parts) == ["train", "test", "holdout"]
    assert list(read(table, columns={"split": None}).parts) == [""]


@pytest.mark.parametrize(
    "table", ["file,text,is_test\na1,One,0\na2,Two,1", "file,text,use\na1,One,train\na2,Two,check"]
)
def test_a_column_that_may_be_of_splits_is_refused(read, table):
    with pytest.raises(DataError, match="--column split="):
        read(table)


def test_a_table_for_training_holds_no_rows_for_testing(lay_out):
    files = {"train.csv": "file,text,split\na,Hi,train\nb,Hi,test", "dev.csv": "file,text\nc,Hi"}
    with pytest.raises(DataError, match=r"train\.csv, line 3: .*--column split="):
        read_corpus(lay_out(files | dict.fromkeys(["a.wav", "b.wav", "c.wav"])))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.TextGrid", 'File type = "ooTextFile"'),
        ("etc/txt.done.data", '( a "Hello there" )'),
        ("PROMPTS", "a HELLO THERE"),
        ("all.stm", "a 1 ann 0.0 0.1 hello there"),
        ("Transcripts.docx", "PK"),
        ("transcripts.yaml", "a: Hello there"),
    ],
)
def test_unread_transcripts_are_refused(lay_out, column, name, content):
    root = lay_out({"a.wav": None, name: content})
    with pytest.raises(DataError, match=r"looks like transcripts.*--column text="):
        read_corpus(root)
    assert column(read_corpus(root, CorpusOptions(columns={"text": None}))) == {"a": None}


def test_paperwork_is_no_transcript(lay_out, column):
    files = {
        "README": "About",
        "LICENSE.txt": "Free",
        "get.sh": "echo hi",
        "MD5SUMS": "ab a.wav",
        "a.json": '{"snr": 3}',
    }
    assert column(read_corpus(lay_out(files | {"a.wav": None}))) == {"a": None}


def test_parts_stay_while_some_audio_is_away(lay_out):
    root = lay_out(listed("data/train/a.wav", "data/test/a.wav"))
    (root / "data/test/a.wav").unlink()
    (root / "data/test").rmdir()
    corpus = read_corpus(root)
    assert (list(corpus.parts), [(each.id, each.part) for each in corpus.rejected]) == (["train"], [("test/a", "test")])


def test_shards_beside_another_layout_are_counted_aloud(lay_out, caplog):
    read_corpus(lay_out(listed("a.wav") | {"more/deep/shard-000001.tar": "", "download.tar.gz": ""}))
    assert "1 shard(s), such as" in caplog.text
