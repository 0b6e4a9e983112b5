import pytest
import soundfile

from lhotse_ext import ConfigError, DataError, Speech, prepare, write_speech
from tests.support import speech


def clips(*ids):
    for name in ids:
        yield Speech(name, speech(0.2, 24000), 24000, f'Say "{name}", é.', {"speaker": "tara", "language": None})


def said(folder):
    (cuts,) = prepare(folder, folder.parent / "cuts", overwrite=True).parts.values()
    return [(cut.supervisions[0].text, cut.supervisions[0].speaker) for cut in cuts]


def test_the_folder_is_a_corpus_of_the_latest_run_alone_also_if_that_broke_off(tmp_path):
    folder = tmp_path / "speech"
    assert write_speech(folder, clips("a", "../b", "test")) == 3
    assert said(folder) == [(f'Say "{name}", é.', "tara") for name in ("a", "../b", "test")]
    with pytest.raises(DataError, match="no clips"):
        write_speech(folder, clips())
    assert len(said(folder)) == 3
    with pytest.raises(DataError, match="same id"):
        write_speech(folder, clips("c", "c"))
    assert said(folder) == [('Say "c", é.', "tara")] and len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("theirs", ["a.wav", "a.flac", "metadata.jsonl", "metadata.csv"])
def test_other_files_are_refused_before_any_work(tmp_path, theirs):
    if theirs.startswith("metadata"):
        (tmp_path / theirs).write_text('{"file_name": "elsewhere/a.flac", "text": "Mine"}\n')
    else:
        soundfile.write(tmp_path / theirs, speech(0.1, 8000), 8000)
    untouched = clips("b")
    with pytest.raises(ConfigError, match=f"{theirs} exists already"):
        write_speech(tmp_path, untouched)
    assert write_speech(tmp_path, untouched, overwrite=True) == 1 and (tmp_path / theirs).exists()


def test_a_wav_file_takes_one_clip(tmp_path):
    write_speech(tmp_path / "one.wav", clips("a"))
    with pytest.raises(ConfigError, match="give a folder"):
        write_speech(tmp_path / "one.wav", clips("a", "b"))
    with pytest.raises(ConfigError, match="written as WAV"):
        write_speech(tmp_path / "one.mp3", clips("a"))
    assert [path.name for path in tmp_path.iterdir()] == ["one.wav"]
