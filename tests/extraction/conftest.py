import multiprocessing

import pytest

from lhotse_ext import extract
from tests.support import contents


@pytest.fixture
def clean(cuts, extractors, tmp_path):
    """What an undisturbed run gives."""
    return contents(extract(cuts, extractors, tmp_path / "clean", progress=False))


@pytest.fixture
def encoded(monkeypatch, extractors):
    """How many clips each model has been given in this process."""
    counts = dict.fromkeys(extractors, 0)
    for name, extractor in extractors.items():

        def counting(clips, *rest, name=name, encode=extractor.model.encode):
            counts[name] += len(clips)
            return encode(clips, *rest)

        monkeypatch.setattr(extractor.model, "encode", counting)
    return counts


@pytest.fixture
def start():
    """Run a function of ``tests.extraction.children`` in a real process, without seconds of imports each time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.extraction.children"])
    processes = []

    def start(function, *arguments, **keywords):
        processes.append(context.Process(target=function, args=arguments, kwargs=keywords))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()
