"""Users' own sources and TFRecord files give the batches that shards give."""

import gzip
import io
import random
import struct

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from dalidet import InputError
from dalidet.loader import TFRecords
from tests.support.loaders import sparing_loader
from tests.support.samples import boxes, encode, members_of, png, write_tar

SAMPLES = {f"k{seed}": (png(seed=seed), boxes(seed % 4, seed=seed)) for seed in range(7)}
PAIRS = list(SAMPLES.values())


def joined(loader):
    batches = list(loader)
    return torch.cat([batch.images for batch in batches]), torch.cat([batch.targets for batch in batches])


@pytest.fixture(scope="module")
def expected(repository, tmp_path_factory):
    shard = write_tar(tmp_path_factory.mktemp("source") / "a.tar", members_of(SAMPLES))
    return joined(sparing_loader(shard, repository, batch_size=3))


def strided():
    for image, rows in PAIRS:
        yield np.frombuffer(image, np.uint8).repeat(2)[::2], np.asfortranarray(rows.repeat(2, 0).astype(">f8"))[::2]


def one_reused_buffer():
    pixels = np.zeros((90, 120, 3), np.uint8)
    for key, (image, rows) in SAMPLES.items():
        pixels[..., ::-1] = Image.open(io.BytesIO(image))
        yield {"key": key, "image": pixels[..., ::-1], "labels": rows.tolist()}


class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return len(PAIRS)

    def __iter__(self):
        raise AssertionError("a data set with indices is read by them")

    def __getitem__(self, index):
        assert (torch.ones(999, 999) * 2).any()  # large enough for OpenMP, which a fork breaks
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        turned = encode(Image.open(io.BytesIO(PAIRS[index][0])).transpose(Image.ROTATE_90), exif=exif)
        return Image.open(io.BytesIO(turned)), torch.from_numpy(PAIRS[index][1])


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (PAIRS, {}),
        (lambda index: (f"k{index}", *PAIRS[index]), {"length": 7, "workers": 1}),
        (strided, {}),
        (one_reused_buffer, {}),
        (Photos(), {}),
        (Photos(), {"workers": 2}),
    ],
    ids=["list", "callable", "strided", "reused buffer", "data set", "data set in workers"],
)
def test_own_sources_match_shards_in_every_epoch(repository, expected, source, options):
    loader = sparing_loader(source, repository, batch_size=3, **options)
    for _ in range(2):
        assert all(map(torch.equal, joined(loader), expected))


def test_ranks_share_a_generator_and_a_spent_one_is_no_empty_epoch(repository):
    loaders = [
        sparing_loader(one_reused_buffer(), repository, batch_size=3, rank=rank, world_size=2) for rank in range(2)
    ]
    keys = [[batch.keys for batch in loader] for loader in loaders]
    assert keys == [[["k0", "k1", "k2"], ["k6"]], [["k3", "k4", "k5"], [""]]]
    with pytest.raises(InputError, match="a generator lasts one epoch"):
        iter(loaders[0])


def test_workers_draw_other_random_numbers_in_each_step_and_epoch(repository):
    def draw(index):
        return f"{random.random()} {np.random.rand()} {torch.rand(1).item()}", *PAIRS[0]

    loader = sparing_loader(draw, repository, length=4, batch_size=1, workers=2)
    assert len({number for _ in range(2) for batch in loader for number in batch.keys[0].split()}) == 24


def test_a_mask_may_be_an_array(repository):
    ids = np.arange(128 * 128).reshape(128, 128).T
    [batch] = sparing_loader(
        [{"image": png(128, 128), "mask": ids}], repository, batch_size=1, sample={"mask": True, "boxes": False}
    )
    assert batch.targets is None
    np.testing.assert_array_equal(batch.tensors["MASK"][0].cpu(), ids)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (None, r"sample 0: the source returned None; expected \(image, labels\)"),
        (png(), "returned a bytes; expected"),
        ((png(), boxes(1), boxes(1)), "the key is a bytes"),
        ((np.zeros((3, 9, 9), np.float32), boxes(1)), r"shape \(3, 9, 9\) and type float32; expected a file's bytes"),
        ((png(), [[1, 2], [3]]), "label.npy is a list of 2; expected an array of numbers"),
        ((png(), {"boxes": []}), "label.npy is a dict; expected"),
        (("a", png(), np.zeros((2, 4))), r"sample a: LABELS: the labels have shape \(2, 4\); expected \(n, 5\)"),
        (("missing.jpg", boxes(1)), "cannot read missing.jpg"),
        ({"pixels": png()}, r"a dict of \['pixels'\]; expected"),
        ({"image": png(), "boxes": np.ones((5, 4)), "labels": np.ones(5)}, "returned boxes apart"),
        ((Image.open(io.BytesIO(png()[:300])), boxes(1)), "sample 0: the Pillow image cannot be used"),
    ],
    ids=range(11),
)
def test_a_wrong_return_value_says_what_was_expected(repository, value, cause):
    with pytest.raises(InputError, match=cause):
        list(sparing_loader(lambda index: value, repository, length=1, batch_size=1))


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (5, {}, "the source is a int; expected shards"),
        (lambda index: None, {}, "needs length="),
        (lambda: PAIRS[0], {}, "returned a tuple, not samples to iterate"),
        (strided, {"shuffle": True}, "a generator is read in order"),
    ],
)
def test_a_wrong_source_is_named(repository, source, options, cause):
    with pytest.raises(InputError, match=cause):
        list(sparing_loader(source, repository, batch_size=1, **options))


def varint(number):
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def example(key, image, rows):
    """A tf.train.Example, written from its protobuf definition."""
    lists = {"image/encoded": field(1, field(1, image)), "image/source_id": field(1, field(1, key.encode()))}
    for edge, column in zip(("xmin", "ymin", "xmax", "ymax"), (rows[:, :4] / [120, 90, 120, 90]).T, strict=True):
        lists[f"image/object/bbox/{edge}"] = field(2, field(1, column.astype("<f4").tobytes()))
    lists["image/object/class/label"] = field(3, field(1, b"".join(varint(int(number)) for number in rows[:, 4])))
    lists["image/filename"] = field(1, b"") if key == "k2" else field(3, field(1, b"\x07"))  # empty, or a number
    wanted = list(lists.items())[: 2 if key == "k4" else None]  # some writers leave out empty lists
    return field(1, b"".join(field(1, field(1, name.encode()) + field(2, value)) for name, value in wanted))


def checksum(data):
    """Bit by bit, from the definitions of CRC-32C and of TensorFlow's mask."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32)


def framed(records):
    parts = (part for record in records for part in (struct.pack("<Q", len(record)), record))
    return b"".join(part + checksum(part) for part in parts)


def test_no_flipped_bit_in_a_tfrecord_file_goes_unnoticed(tmp_path):
    by_tensorboard = "000000000000000029039807d8ea82a20700000000000000bbd79f1164616c696465749c4c90ed"
    assert framed([b"", b"dalidet"]).hex() == by_tensorboard
    data, path = framed([example("k4", b"an image", PAIRS[0][1])] * 2), tmp_path / "a"

    def problems(content):
        path.write_bytes(content)
        return [one.sample.problem for one in TFRecords(path).read([0, 1])]

    assert problems(data) == [None, None]
    for place in range(len(data)):
        damaged = data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :]
        record, within = divmod(place, len(data) // 2)
        if within < 12:
            with pytest.raises(InputError, match=f"damaged at byte {place - within} .a record's length"):
                problems(damaged)
        else:
            found = problems(damaged)
            assert (found[record], found[1 - record]) == ("the record is damaged: its content fails its checksum", None)


def test_tfrecords_match_shards_shuffled_across_files(repository, expected, tmp_path):
    records = [example(key, *sample) for key, sample in SAMPLES.items()]
    (tmp_path / "val-0.tfrecord").write_bytes(framed(records[:3]))
    (tmp_path / "val-1.tfrecord").write_bytes(framed([*records[3:], b"\xff" * 50]))
    loader = sparing_loader(TFRecords(tmp_path / "val-*"), repository, batch_size=3, shuffle=True, on_error="skip")
    batches = list(loader)
    order = [list(SAMPLES).index(key) for batch in batches for key in batch.keys]
    assert sorted(order) == list(range(7)) != order
    assert loader.skipped == [("7", "the record is no detection tf.Example")]
    images, targets = joined(batches)
    assert torch.equal(images, expected[0][order])
    torch.testing.assert_close(targets, expected[1][order], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(gzip.compress, "or is compressed"), (lambda data: data[:-9], "cut short"), (lambda data: data[:5], "cut short")],
)
def test_a_cut_or_compressed_tfrecord_file_is_refused(tmp_path, damage, cause):
    (tmp_path / "a").write_bytes(damage(framed([example("a", *PAIRS[1])])))
    with pytest.raises(InputError, match=cause):
        TFRecords(tmp_path / "a")
