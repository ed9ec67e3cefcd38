"""A GPU that lacks memory gives the loader an error. Most tests imitate its decoder around DALI's CPU pipeline."""

import ctypes
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from dalidet import DalidetError
from dalidet.builds import decoder_faults
from dalidet.builds.dali_pipeline import open_pipeline
from dalidet.loader import Loader, decoder
from dalidet.loader import loader as loader_module
from dalidet.pipelines.dali.graphs import serialize
from tests.support.samples import UNDECODABLE, boxes, jpeg
from tests.support.servers import ROOT

PAIRS = [(jpeg(seed=seed), boxes(1, seed=seed)) for seed in range(4)]
NOT_MADE = b"\x1b[0;31m[ERROR] \x1b[0m[nvjpeg_hw_decoder] Could not create nvjpeg decoder:"


@pytest.fixture
def on_imitated_gpu(repository, monkeypatch):
    """Makes a loader whose third lane prints `printed` when it is opened, and whose lanes run through `run`."""

    def make(pairs=PAIRS, printed=b"", run=lambda sound, inputs, _lane: sound.run(**inputs), **options):
        lanes = []

        class Lane:
            def __init__(self, sound):
                self._pipe, self.sound, self.number = sound._pipe, sound, len(lanes)
                lanes.append(self)
                os.write(2, printed if self.number == 2 else b"")

            def run(self, **inputs):
                return run(self.sound, inputs, self.number)

        def opened(serialized, *, device_id, **sizes):
            sound = open_pipeline(serialized, device_id=None, **sizes)
            return sound if device_id is None else Lane(sound)

        adapted = loader_module.adapted
        with monkeypatch.context() as patch:
            patch.setattr(loader_module, "device_id_for", lambda *_, **__: 0)
            patch.setattr(loader_module, "adapted", lambda *given: adapted(*given[:3], None))
            patch.setattr(decoder, "open_pipeline", opened)
            return Loader(pairs, repository, batch_size=2, framework="dlpack", **options)

    return make


@pytest.mark.parametrize(
    "sample",
    [
        {},
        {"augment": {"crop": 0.3, "flip": 0.5, "zoom_out": 2}, "mask": True},
        {"cameras": ["left", "right"]},
        {"clip": {"max_frames": 3}},
    ],
)
def test_a_sound_decoder_passes_and_what_else_is_printed_is_passed_on(on_imitated_gpu, capfd, sample):
    on_imitated_gpu(printed=b"[WARNING] of no concern\n", sample=sample)
    os.write(2, b"later\n")
    assert capfd.readouterr().err.endswith("[WARNING] of no concern\nlater\n")


@pytest.mark.parametrize("cause", [b"nvjpeg error #5 (allocator failure) when running", b"CUDA error #2 when running"])
def test_a_decoder_that_could_not_be_made_is_an_error(on_imitated_gpu, cause):
    with pytest.raises(DalidetError, match=r"lack of memory \(\[nvjpeg_hw_decoder\] Could not create"):
        on_imitated_gpu(printed=NOT_MADE + cause + b"\n")


def test_the_real_library_is_heard_while_a_pipeline_is_opened(repository, monkeypatch):
    """At this level it tells of each decoder that it makes."""
    monkeypatch.setenv("DALI_NVIMGCODEC_LOG_LEVEL", "3")
    monkeypatch.setattr(decoder_faults, "DECODER_FAULT", re.compile(rb"create libjpeg_turbo_decoder"))
    card = loader_module.adapted(loader_module.card_for(repository, ""), None, None, None)
    serialized = serialize(decoder.sample_graph(card), card)
    with pytest.raises(DalidetError, match="create libjpeg_turbo_decoder"), decoder_faults.hearing_decoder_faults():
        open_pipeline(serialized, batch_size=1, threads=1, device_id=None)


def print_as_cpp(line):
    library = ctypes.CDLL("libstdc++.so.6")
    shift = library["_ZStlsISt11char_traitsIcEERSt13basic_ostreamIcT_ES5_PKc"]  # operator<<(ostream&, const char*)
    shift(ctypes.byref(ctypes.c_char.in_dll(library, "_ZSt4cerr")), line)


def test_no_batch_is_given_out_during_which_an_allocation_failed(on_imitated_gpu):
    failures = []

    def run(sound, inputs, _lane):
        if inputs["ADMITTED_IMAGE"][0].tobytes() == PAIRS[0][0] and failures:
            print_as_cpp(failures.pop())
            inputs = inputs | {"ADMITTED_IMAGE": inputs["ADMITTED_IMAGE"][::-1]}
        return sound.run(**inputs)

    loader = on_imitated_gpu(PAIRS[:2], run=run)
    [right] = loader
    line = b"[ERROR] [nvjpeg_hw_decoder] Could not decode jpeg code stream - nvjpeg error #5 (allocator failure)\n"
    failures += [line]
    [second_try] = loader
    assert (failures, np.array_equal(second_try.images, right.images)) == ([], True)
    failures += [line, line]
    with pytest.raises(DalidetError, match="allocator fail"):
        next(iter(loader))


def test_what_the_real_library_prints_during_a_batch_is_heard(on_imitated_gpu, monkeypatch):
    monkeypatch.setenv("DALI_NVIMGCODEC_LOG_LEVEL", "3")
    loader = on_imitated_gpu(PAIRS[:2])
    monkeypatch.setattr(decoder_faults, "DECODER_FAULT", re.compile(rb"libjpeg_turbo_decoder process"))
    with pytest.raises(DalidetError, match="libjpeg_turbo_decoder process"):
        next(iter(loader))


def test_a_decoder_that_silently_leaves_one_picture_unwritten_is_an_error(on_imitated_gpu):
    def run(sound, inputs, lane):
        if lane == 2 and len(inputs["SIZE"]) > 1:
            inputs["ADMITTED_IMAGE"][-1] = np.frombuffer(jpeg(64, 64), np.uint8)
        return sound.run(**inputs)

    with pytest.raises(DalidetError, match="a test picture came out wrong"):
        on_imitated_gpu(run=run)


def test_only_a_sample_that_the_cpu_fails_on_too_is_skipped(on_imitated_gpu):
    def run(sound, inputs, _lane):
        if any(file.tobytes() == PAIRS[3][0] for file in inputs["ADMITTED_IMAGE"]):
            raise RuntimeError("Failed to decode sample #0 : ")
        return sound.run(**inputs)

    loader = on_imitated_gpu([(UNDECODABLE, boxes(0)), *PAIRS[1:]], run=run, on_error="skip")
    with pytest.raises(DalidetError, match="it failed on sample 3, which the CPU decodes"):
        list(loader)
    assert [key for key, _ in loader.skipped] == ["0"]


@pytest.mark.gpu
@pytest.mark.skipif(not os.environ.get("DALIDET_TEST_FILL_GPU"), reason="DALIDET_TEST_FILL_GPU is not set")
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("free_mib", [8, 100, 300, 600, 800, 1000, 1400, 2000])
def test_on_a_full_gpu_the_pixels_are_right_or_there_is_an_error(repository, when, free_mib):
    command = [sys.executable, "-m", "tests.support.programs.full_gpu", repository, when, str(free_mib)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode, done.stdout.strip() in ("right", "error")) == (0, True), done.stdout + done.stderr
