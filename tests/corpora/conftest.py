import numpy as np
import pytest
import soundfile

from lhotse_ext.corpora import CorpusOptions, read_corpus


@pytest.fixture(scope="session")
def write_audio():
    """Write noise to a path, in the format that its suffix names."""

    def write_audio(path, seconds=0.1, rate=8000, channels=1):
        path.parent.mkdir(parents=True, exist_ok=True)
        samples = np.random.default_rng(0).uniform(-0.3, 0.3, (round(seconds * rate), channels))
        opus = {"format": "OGG", "subtype": "OPUS"} if path.suffix == ".opus" else {}
        soundfile.write(path, samples, rate, **opus)
        return path

    return write_audio


@pytest.fixture
def folder(tmp_path, write_audio):
    """A corpus folder with four clips of a second in ``wavs``, and no table yet."""
    for name in ("a1", "a2", "a3", "007"):
        write_audio(tmp_path / "corpus" / "wavs" / f"{name}.wav", seconds=1)
    return tmp_path / "corpus"


@pytest.fixture
def read(folder):
    """Write a table into ``folder`` and read it."""

    def read(content, name="table.csv", **options):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_corpus(folder / name, CorpusOptions(**options))

    return read


@pytest.fixture(scope="session")
def column():
    """One attribute of each supervision in a part, by cut id."""

    def column(corpus, name="text", part=""):
        return {cut.id: getattr(cut.supervisions[0], name) for cut in corpus.parts[part]}

    return column


@pytest.fixture
def lay_out(tmp_path, write_audio):
    """Make a folder from ``{path: text}``, where None stands for a tenth of a second of audio and a number for more."""

    def lay_out(files):
        for name, text in files.items():
            path = tmp_path / "root" / name
            if not isinstance(text, str):
                write_audio(path, text or 0.1, rate=16000)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
        return tmp_path / "root"

    return lay_out
