"""``lhotse-ext`` as it is, but printing last the seconds that the models computed and took to load."""

import atexit
import json
import time
from functools import wraps

from lhotse_ext import SnacExtractor, WhisperExtractor
from lhotse_ext.__main__ import run

seconds = {"computing": 0.0, "loading": 0.0}


def timed(method, account):
    @wraps(method)
    def call(*arguments, **keywords):
        began = time.perf_counter()
        result = method(*arguments, **keywords)
        seconds[account] += time.perf_counter() - began
        return result

    return call


def load_and_check(load):
    """The first use loads the kernels and checks them, which must not count as computing."""

    def call(extractor):
        model = load(extractor)
        _ = model._encoder
        return model

    return call


for kind in (WhisperExtractor, SnacExtractor):
    kind.load_model = timed(load_and_check(kind.load_model), "loading")
    kind._encode = timed(kind._encode, "computing")
atexit.register(lambda: print(json.dumps(seconds)))
run()
