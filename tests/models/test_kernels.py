"""What the CPU kernels are built from: their functions, their machine code and their cache."""

import math
import os
import pickle
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

import lhotse_ext
from lhotse_ext.models.cpu import functions, vectors
from lhotse_ext.models.cpu.vectors import LANES, load, store
from tests.support import speech

X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86-64 processors")
AVX2, AVX512 = "+avx,+avx2,+fma", "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512vnni"


def lane_by_lane(function, x):
    @numba.njit
    def apply(x):
        for at in range(0, len(x), LANES):
            store(x, at, function(load(x, at)))
        return x

    return apply(np.resize(x, -(-len(x) // LANES) * LANES))[: len(x)]


def python(script, *arguments, cwd, **environment):
    inherited = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    command, environment = [sys.executable, "-c", script, *arguments], inherited | environment
    outcome = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr
    return outcome


def test_gelu_is_as_exact_as_float32_at_any_size():
    sizes = np.concatenate([np.linspace(0, 12, 20001), np.geomspace(1e-20, 1e9, 5000)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    exact = np.array([value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()])
    np.testing.assert_allclose(lane_by_lane(functions.gelu, x), exact, rtol=1.5e-7, atol=1e-7)


def test_powers_of_two_are_exact_down_to_their_floor_and_keep_nan():
    x = np.append(np.linspace(-70, 0, 100001), [-1e30, -np.inf, np.nan]).astype(np.float32)
    exact = 2 ** np.maximum(x.astype(np.float64), -60)
    np.testing.assert_allclose(lane_by_lane(functions.power_of_two, x), exact, rtol=2.5e-7)


@X86
@pytest.mark.parametrize(
    ("processor", "features", "register", "sums", "for_pairs"),
    [("haswell", AVX2, "ymm", 12, "vpmaddwd"), ("cascadelake", AVX512, "zmm", 24, "vpdpwssd")],
    ids=["avx2", "avx512"],
)
def test_the_products_loop_stays_in_full_width_registers(tmp_path, processor, features, register, sums, for_pairs):
    """LLVM can spill or split the sums, which gives right answers thirty times as slowly."""
    script = """
import numba
from lhotse_ext.models.cpu.products import ROWS, product
from lhotse_ext.models.cpu.vectors import LANES, store

@numba.njit(["void(f4[::1], f4[::1], i8, i8, i8)", "void(i4[::1], i4[::1], i8, i8, i8)"])
def multiply(x, y, rows, step, depth):
    sums = product((x, 0, step, 1), rows, (y, 0), depth)
    for i in range(rows):
        store(y, i * LANES, sums[i])

print(*multiply.inspect_asm().values())
"""
    assembly = python(script, cwd=tmp_path, NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES=features).stdout
    for instruction in ("vfmadd", for_pairs):
        loop = max(re.split(r"\n\.LBB|\n\tj", assembly), key=lambda block: block.count(instruction))
        products = len(re.findall(rf"{instruction}.*{register}", loop))
        assert products >= sums and len(re.findall(r"\n\tv(?!paddd)", loop)) <= 1.7 * products
        assert not re.search(r"mm\d+, -?\d*\(%r[sb]p\)", loop)


@pytest.mark.skipif(not vectors.has_feature("avx2"), reason="runs AVX2 code")
def test_results_are_the_same_with_the_other_vector_width(extractors, tmp_path):
    """On an AVX2 processor, LLVM lowers the AVX-512 layout to what there is."""
    script = """
import sys, numba, numpy
from lhotse_ext import SnacExtractor, SnacExtractorConfig, WhisperExtractor, WhisperExtractorConfig
if sys.argv[3] == "48":
    numba.njit(lambda: 0)()  # The code generator is set up before the layout is chosen.
    numba.config.CPU_FEATURES = "+avx2,+fma,+avx512f"
from lhotse_ext.models.cpu.vectors import LANES
snac = SnacExtractor(SnacExtractorConfig(sys.argv[1], "cpu"))
whispers = [WhisperExtractor(WhisperExtractorConfig(sys.argv[2], "cpu", precision=name)) for name in ("auto", "int16")]
numpy.savez("out", LANES, *(model.encode(numpy.load("clip.npy"), 24000) for model in (snac, *whispers)))
"""
    clip, other = speech(2, 24000), 64 - LANES
    np.save(tmp_path / "clip.npy", clip)
    narrow = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": AVX2}
    models = [extractors[name].config.model for name in ("snac", "whisper")]
    outcome = python(script, *models, str(other), cwd=tmp_path, NUMBA_CACHE_DIR=str(tmp_path), **narrow)
    lanes, codes, states, in_int16 = np.load(tmp_path / "out.npz").values()
    assert lanes == other and "Not using" not in outcome.stderr
    assert np.array_equal(codes, extractors["snac"].encode(clip, 24000))
    assert np.array_equal(states, extractors["whisper"].encode(clip, 24000))
    config = lhotse_ext.WhisperExtractorConfig(models[1], "cpu", precision="int16")
    assert np.array_equal(in_int16, lhotse_ext.WhisperExtractor(config).encode(clip, 24000))


def test_without_numbas_compiler_torch_takes_over(extractors, tmp_path):
    script = (
        "import pickle, numpy; clip = numpy.ones(999, 'f4');"
        "print(*(each.encode(clip, 16000).shape for each in pickle.load(open('extractors', 'rb')).values()))"
    )
    (tmp_path / "extractors").write_bytes(pickle.dumps(extractors))
    outcome = python(script, cwd=tmp_path, NUMBA_DISABLE_JIT="1")
    assert outcome.stdout == "(4, 32) (1, 7)\n" and "for SNAC: NUMBA_DISABLE_JIT is set" in outcome.stderr


def test_kernels_are_cached_with_a_read_only_install_and_renewed_with_their_parts(tmp_path):
    """A file in place of ``__pycache__`` stands for a read-only folder, which would not stop root."""
    package = tmp_path / "lhotse_ext"
    shutil.copytree(Path(lhotse_ext.__file__).parent / "models", package / "models", ignore=lambda *_: ["__pycache__"])
    for path in ("__init__.py", "models/snac/__init__.py", "models/snac/__pycache__", "file"):
        (package / path).write_text("")
    script = (
        "import numpy; from lhotse_ext.models.snac.kernels import apply_snake;"
        "x = numpy.ones((2, 48), 'f4'); apply_snake(x, x / 2); print(x[0, 0], len(apply_snake.stats.cache_hits))"
    )

    def run(cache=tmp_path / "cache"):
        outcome = python(script, cwd=tmp_path, XDG_CACHE_HOME=str(cache))
        value, hits = outcome.stdout.split()
        return round(float(value), 4), int(hits), "NUMBA_CACHE_DIR" in outcome.stderr

    assert [run(), run()] == [(1.5, 0, False), (1.5, 1, False)]
    source = package / "models/cpu/functions.py"
    source.write_text(source.read_text().replace("sine * gain", "sine * gain * 2.0"))
    assert run() == (2, 0, False)
    (package / "models/snac/fused.py").write_text("")
    assert run() == (2, 0, False)
    assert run(package / "file") == (2, 0, True)
