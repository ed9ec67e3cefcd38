"""The loader: order, admission and decoding, each a few steps ahead of the next."""

import itertools
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dalidet.boxes import BoxFormat
from dalidet.builds.card import Card
from dalidet.builds.inventory import cards_in
from dalidet.builds.sample_settings import SampleSettings
from dalidet.data.shards.objects import Convention
from dalidet.errors import InputError
from dalidet.interfaces import Resource
from dalidet.loader import order
from dalidet.loader.admission import Admission, Row
from dalidet.loader.batches import Batch, Convert, make_batch, to_torch
from dalidet.loader.decoder import BatchDecoder, Decoded
from dalidet.loader.sources import ShardSource, open_source
from dalidet.loader.state import Position, position_in, state_of
from dalidet.loader.workers import Pending, ahead, start_workers
from dalidet.machine import core_count, gpu_count
from dalidet.pipelines import Recipe

log = logging.getLogger(__name__)

_GPU_LANES = 3  # pipelines, so that one's work on the host overlaps another's on the GPU
_GPU_WORKERS = 8  # one admits about 700 photos a second


class Loader(Resource):
    """Batches of `source`, preprocessed as `recipe` serves them. Each loop over it is one epoch.

    `recipe` is a model repository, a recipe file or a `Recipe`. docs/loader.md describes the options.
    A bad option or sample raises `InputError`.
    """

    def __init__(
        self,
        source: Any,
        recipe: Recipe | str | Path,
        *,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        balance: tuple[int, int] | None = None,
        targets: Literal["padded", "dicts"] = "padded",
        sample: Mapping[str, Any] | None = None,
        member: str | None = None,
        drop_crowds: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        framework: Literal["torch", "dlpack"] = "torch",
        device: object = None,
        workers: int | None = None,
        length: int | None = None,
        name: str = "",
    ) -> None:
        _check_choice("targets", targets, "padded", "dicts")
        _check_choice("on_error", on_error, "raise", "skip")
        _check_choice("framework", framework, "torch", "dlpack")
        for option, value in {"rank": rank, "world_size": world_size, "seed": seed, "workers": workers or 0}.items():
            if not isinstance(value, Integral):
                raise InputError(f"{option} must be a whole number, not {value!r}")
        if not 0 <= rank < world_size or min(seed, workers or 0) < 0:
            raise InputError("rank counts from 0 to world_size - 1, and seed and workers cannot be negative")
        self._batch_size = _batch_size(batch_size, balance)
        self._shuffle, self._seed, self._balance = shuffle, seed, balance
        self._rank, self._world_size = rank, world_size
        self._as_dicts, self._skip = targets == "dicts", on_error == "skip"
        self._next = self._position = Position(0)  # where the next loop starts, and where the latest stands
        self.skipped: list[tuple[str, str]] = []  # the key and cause of each bad sample in the latest epoch

        card = card_for(recipe, name)
        device_id = device_id_for(device, card, use_torch=framework == "torch")
        self._source = open_source(source, length)
        card = adapted(card, sample, self._source.label_format, device_id)
        assert card.sample
        if not card.preprocessing.canvas_hw and (self._batch_size > 1 or card.sample != SampleSettings()):
            raise InputError("batches and sample options need a fixed canvas; set resize to letterbox or stretch")
        if not card.sample.boxes and (self._as_dicts or (balance and not card.sample.image_classes)):
            raise InputError('targets="dicts" needs boxes, and balance needs boxes or image_classes')
        if self._source.length is None and (shuffle or balance):
            raise InputError(
                "a generator is read in order; to shuffle or balance, pass a sequence or a function of an index"
            )
        if workers and not self._source.may_fork:
            raise InputError("generators are read in this process; leave out workers")
        if card.sample.boxes:
            self._source.settle_labels(Convention.of(card))

        cores, on_gpu = core_count(), device_id is not None
        fast = on_gpu and isinstance(self._source, ShardSource)
        self._workers = workers if workers is not None else min(_GPU_WORKERS, cores // 2) if fast else 0
        self._lanes = _GPU_LANES if on_gpu else 1
        self._convert: Convert = to_torch(device_id) if framework == "torch" else lambda array: array
        self._admission = Admission(self._source, card, member=member, drop_crowds=drop_crowds)
        threads = min(cores, 4 if on_gpu else 16)
        self._decoder = BatchDecoder(
            card, batch_size=self._batch_size, lanes=self._lanes, threads=threads, device_id=device_id
        )
        self._by_class = self._admission.indices_by_class(self._meet_bad) if balance else {}
        self._never_drawn = list(self.skipped)

    def close(self) -> None:
        """Removes the temporary copies of downloaded and compressed shards."""
        self._source.close()

    @property
    def class_names(self) -> dict[int, str] | None:
        """What the class ids in the targets mean, if the shards say so."""
        return self._source.categories

    def set_epoch(self, epoch: int) -> None:
        """The next loop is this epoch, as after a checkpoint. Otherwise epochs count up from 0.

        A place within this same epoch, from `load_state_dict`, is kept.
        """
        if epoch < 0:
            raise InputError(f"epochs count from 0, not {epoch}")
        self._next = self._position = self._next if epoch == self._next.epoch else Position(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was taken, in plain values that JSON holds. Any rank can load it."""
        return state_of(self._position, int(self._rank), self._order())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next loop gives the rest of the state's epoch, exactly as the loader that saved it would have."""
        self._next = self._position = position_in(state, self._rank, self._order())

    def _order(self) -> dict[str, Any]:
        return {
            "seed": int(self._seed),
            "shuffle": bool(self._shuffle),
            "batch_size": self._batch_size,
            "world_size": int(self._world_size),
            "balance": None if self._balance is None else list(map(int, self._balance)),
            "length": None if self._source.length is None else int(self._source.length),
            "keys": self._source.fingerprint,
        }

    def __len__(self) -> int:
        """The steps in an epoch, the same on every rank."""
        if self._source.length is None:
            raise TypeError("a loader over a generator has no length")
        return math.ceil(self._source.length / (self._batch_size * self._world_size))

    def __iter__(self) -> Iterator[Batch]:
        position = self._next
        draws = self._draws(np.random.default_rng([self._seed, position.epoch]))
        self._position, self._next = position, Position(position.epoch + 1)
        self.skipped = self._never_drawn + position.skipped
        steps = order.steps_of(draws, self._batch_size, self._rank, self._world_size)
        return self._batches(itertools.islice(steps, position.step, None), position)

    def _draws(self, random: np.random.Generator) -> Iterator[order.Draw]:
        count = self._source.length
        if self._balance:
            return order.balanced(self._by_class, *self._balance, len(self) * self._world_size, random)
        if count is None:
            return order.in_order(self._source.stream(), random)
        return order.in_order(map(int, random.permutation(count)) if self._shuffle else range(count), random)

    def _batches(self, steps: Iterator[order.Step], position: Position) -> Iterator[Batch]:
        admitting_depth, process = self._workers + 1, os.getpid()
        self._decoder.start()
        with ExitStack() as stack:
            admit = start_workers(stack, self._admission, self._workers, admitting_depth + self._lanes + 1)
            lanes = ThreadPoolExecutor(self._lanes, "dalidet-decode")
            stack.callback(lanes.shutdown, cancel_futures=True)
            decoding = (lanes.submit(self._decode, rows) for rows in ahead(map(admit, steps), admitting_depth))
            for future in ahead(decoding, self._lanes):
                decoded = future.result()
                for row in decoded.bad:
                    self._meet_bad(row)
                    position.skipped.append(self.skipped[-1])
                batch = make_batch(decoded, self._convert, as_dicts=self._as_dicts) if decoded.rows else None
                position.step += 1
                try:
                    if batch:
                        yield batch
                finally:
                    if os.getpid() != process:
                        stack.pop_all()  # the threads and workers are the parent's
                if os.getpid() != process:
                    raise InputError("this loop began before the process was forked; start a new loop over the loader")
        if self._position is position:
            self._position = self._next

    def _decode(self, rows: Pending) -> Decoded:
        # Among several ranks a skipped sample leaves padding, so that all keep the same steps and batch sizes.
        return self._decoder.decode(rows(), self._admission.padding if self._world_size > 1 else None)

    def _meet_bad(self, row: Row) -> None:
        message = f"sample {row.key}: {row.problem}"
        if row.origin:
            message = f"{row.origin}: {message}"
        if not self._skip:
            raise InputError(message)
        log.warning("skipped %s", message)
        self.skipped.append((row.key, str(row.problem)))


def _check_choice(option: str, value: str, *allowed: str) -> None:
    if value not in allowed:
        raise InputError(f"{option} is {' or '.join(map(repr, allowed))}, not {value!r}")


def _batch_size(wanted: int | None, balance: tuple[int, int] | None) -> int:
    if balance is not None:
        if np.shape(balance) != (2,) or min(balance) < 1 or wanted not in (None, math.prod(balance)):
            raise InputError("balance is (classes, samples of each), and batch_size, if given, is their product")
        return int(math.prod(balance))
    if wanted is None or not isinstance(wanted, Integral) or wanted < 1:
        raise InputError(f"batch_size must be a whole number of at least 1, not {wanted!r}")
    return int(wanted)


def card_for(recipe: Recipe | str | Path, name: str) -> Card:
    """The build's card. From a model repository, this needs neither PyTorch nor the checkpoint."""
    if not isinstance(recipe, Recipe) and not Path(recipe).is_file():
        cards = cards_in(Path(recipe))
        if not cards:
            raise InputError(f"{recipe} is neither a model repository nor a recipe file")
        if name not in cards:
            raise InputError(f"{recipe} has no build called {name!r}; name= is one of {sorted(cards)}")
        return cards[name]
    from dalidet.pipelines import models
    from dalidet.pipelines.plan import plan

    recipe = recipe if isinstance(recipe, Recipe) else Recipe.from_toml(recipe)
    return plan(recipe, models.open_source(recipe))


def adapted(
    card: Card, sample: Mapping[str, Any] | None, label_format: BoxFormat | None, device_id: int | None
) -> Card:
    """`sample` replaces single keys of the build's `[sample]` table."""
    settings = Recipe(sample=(card.sample or SampleSettings()).model_dump() | dict(sample or {})).sample
    changes: dict[str, Any] = {"sample": settings, "label_format": label_format or card.label_format}
    changes |= {"device": "cpu", "pixel_precision": "fp32"} if device_id is None else {"device": "gpu"}
    return card.model_copy(update=changes)


def device_id_for(device: object, card: Card, *, use_torch: bool) -> int | None:
    """The GPU to run on, or None for the CPU."""
    found = re.fullmatch(r"cpu|(?:gpu|cuda)(?::(\d+))?", str(device or card.device))
    if not found:
        raise InputError(f"device is cpu, cuda or cuda:N, not {device}")
    if found[0] == "cpu":
        return None
    if int(found[1] or 0) >= gpu_count():
        raise InputError(f'the loader is to run on {found[0]}, and CUDA finds {gpu_count()} GPUs; pass device="cpu"')
    if found[1] or not use_torch:
        return int(found[1] or 0)
    import torch

    return torch.cuda.current_device()
