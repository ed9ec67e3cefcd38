"""Runs the serialized `prepare_sample` pipeline on admitted rows."""

import ctypes
import dataclasses
import functools
import os
import queue
import weakref
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import Pipeline
from nvidia.dali.tensors import TensorListGPU

from dalidet.admit import UNDECODABLE, is_decode_error
from dalidet.builds.card import Card
from dalidet.builds.dali_pipeline import open_pipeline
from dalidet.builds.decoder_faults import DecoderFault, hearing_decoder_faults, run_watched
from dalidet.errors import InputError
from dalidet.loader.admission import Row
from dalidet.loader.gpu_checks import check_full_batch
from dalidet.pipelines.dali.graphs import sample_graph, serialize


class Decoded(NamedTuple):
    rows: list[Row]
    bad: list[Row]
    tensors: dict[str, Any]  # NumPy arrays, or DALI's tensors on the GPU; later batches never reuse their memory


class BatchDecoder:
    """`lanes` threads may call it at once."""

    def __init__(self, card: Card, *, batch_size: int, lanes: int, threads: int, device_id: int | None) -> None:
        self._card, self._batch_size = card, batch_size
        self._graph = sample_graph(card)
        serialized = serialize(self._graph, card)
        self._open = functools.partial(
            open_pipeline, serialized, batch_size=batch_size, threads=threads, device_id=device_id
        )
        self._lanes, self._on_gpu = lanes, device_id is not None
        self._pipelines: list[Pipeline] = []
        self.start()
        _decoders.add(self)
        self._on_cpu = None
        if self._on_gpu:
            cpu_card = card.model_copy(update={"device": "cpu", "pixel_precision": "fp32"})
            self._on_cpu = BatchDecoder(cpu_card, batch_size=1, lanes=1, threads=1, device_id=None)

    def start(self) -> None:
        """Opens the pipelines, unless this process has them already."""
        if self._pipelines:
            return
        if self._on_gpu and self in _decoders:
            raise InputError(
                'CUDA cannot be used after a fork; start the process with "spawn" and make the loader there'
            )
        self._pipelines = [self._open_on_gpu() if self._on_gpu else self._open() for _ in range(self._lanes)]
        self._idle: queue.SimpleQueue[Pipeline] = queue.SimpleQueue()
        for pipeline in self._pipelines:
            self._idle.put(pipeline)

    def abandon(self) -> None:
        """A fork copies no threads, so to run, shut down or free the parent's pipelines would wait for ever."""
        while self._pipelines:
            pipeline = self._pipelines.pop()
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline._pipe))
            pipeline._pipe = None

    def decode(self, rows: list[Row], stand_in: Row | None) -> Decoded:
        """A bad row gives its place to `stand_in` or, without one, leaves the batch."""
        try:
            return self._decode_admitted(rows, stand_in)
        except RuntimeError as error:
            if not is_decode_error(error):
                raise
        return self._decode_admitted([self._tried_alone(row) for row in rows], stand_in)

    def _open_on_gpu(self) -> Pipeline:
        """pipelines/ensembles/warmup.py says why it must start with a full batch."""
        with hearing_decoder_faults():
            pipeline = self._open()
            check_full_batch(lambda rows: pipeline.run(**self._inputs(rows)), self._card, self._batch_size)
        return pipeline

    def _decode_admitted(self, rows: list[Row], stand_in: Row | None) -> Decoded:
        kept = [row for row in (stand_in if row.problem else row for row in rows) if row]
        return Decoded(kept, [row for row in rows if row.problem], self._run(kept) if kept else {})

    def _tried_alone(self, row: Row) -> Row:
        try:
            if not row.problem:
                self._run([row])
        except RuntimeError as error:
            if not is_decode_error(error):
                raise
            # DALI words a failed allocation as it does a damaged file, and a good sample must not be skipped.
            if self._on_cpu and not self._on_cpu._tried_alone(row).problem:
                raise DecoderFault(f"it failed on sample {row.key}, which the CPU decodes") from error
            return dataclasses.replace(row, problem=UNDECODABLE)
        return row

    def _inputs(self, rows: list[Row]) -> dict[str, Any]:
        inputs: dict[str, Any] = {name: [row.inputs[name] for row in rows] for name in rows[0].inputs}
        if self._graph.inputs[-1].name == "SEED":
            inputs["SEED"] = np.array([[row.seed] for row in rows], np.int64)
        return inputs

    def _run(self, rows: list[Row]) -> dict[str, Any]:
        inputs, pipeline = self._inputs(rows), self._idle.get()
        try:
            outputs = run_watched(lambda: pipeline.run(**inputs)) if self._on_gpu else pipeline.run(**inputs)
        finally:
            self._idle.put(pipeline)
        return {
            tensor.name: batch.as_tensor() if isinstance(batch, TensorListGPU) else np.asarray(batch.as_tensor())
            for tensor, batch in zip(self._graph.outputs, outputs, strict=True)
        }


_decoders: weakref.WeakSet[BatchDecoder] = weakref.WeakSet()


def _abandon_all() -> None:
    for decoder in _decoders:
        decoder.abandon()


os.register_at_fork(after_in_child=_abandon_all)
