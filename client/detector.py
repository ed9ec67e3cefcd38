"""The client for single images."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from dalidet.client.detections import Arrays, Detections, Evaluation, detections_in, evaluation_in
from dalidet.client.rpc.connection import DEFAULT_URL, Access, Connection, Inputs
from dalidet.client.rpc.dispatcher import DEFAULT_TIMEOUT_S, Dispatcher, Pace, default_concurrency
from dalidet.client.runs.jobs import sample_inputs
from dalidet.data.sample import Sample
from dalidet.errors import DalidetError, InputError
from dalidet.interfaces import Resource

File = bytes | str | Path


class Detector(Resource):
    """A served detector. Methods take a file's bytes or its path, and may be called from several threads.

    A refused file raises `InputError`, and a server that does not answer `ServerError`. Each try has the deadline
    `timeout_s`; a server that is restarting or overloaded is given as long again.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        name: str = "",
        timeout_s: float = DEFAULT_TIMEOUT_S,
        access: Access | None = None,
    ) -> None:
        self._connection = Connection(url, name, access)
        try:
            self._card = self._connection.card()
            concurrency = default_concurrency(self._card, self._connection.gpu_count(self._card))
            self._pace = Pace(concurrency, timeout_s, patience_s=timeout_s)
        except DalidetError:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    @property
    def class_names(self) -> dict[int, str]:
        """The name of each class id, in the version of the model that answered last."""
        return dict(self._card.class_names)

    def detect(self, image: File) -> Detections:
        """Every detection, best first; `Detections.above` applies a threshold."""
        return detections_in(self._call("detect", IMAGE=image))

    def detect_many(self, images: Iterable[File]) -> Iterator[Detections | DalidetError]:
        """Sends images concurrently and yields in their order. An image that fails yields its error."""
        work = ((index, self._read(IMAGE=image)) for index, image in enumerate(images))
        early: dict[int, Detections | DalidetError] = {}
        due = 0
        for outcome in self._dispatcher("detect").run(work):
            self._follow(outcome.model_version)
            early[outcome.tag] = outcome.error or detections_in(outcome.outputs)
            while due in early:
                yield early.pop(due)
                due += 1

    def evaluate(self, image: File, labels: File) -> Evaluation:
        """The detections, and the `.npy` labels as the server decoded them, in the same frame."""
        return evaluation_in(self._call("evaluate", IMAGE=image, LABELS=labels))

    def preprocess(self, image: File, labels: File) -> Arrays:
        """The outputs of the `preprocess` ensemble by name, without the batch axis."""
        return self._call("preprocess", IMAGE=image, LABELS=labels)

    def sample(self, members: Mapping[str, File], *, seed: int = 0) -> Arrays:
        """The outputs of the `sample` ensemble for a sample's members, named as in a shard: `RGB.webp`, `label.npy`."""
        files = self._read(**members)
        if isinstance(files, InputError):
            raise files
        sample = Sample("", files, lambda name, _: files[name])
        return self._send("sample", sample_inputs(sample, self._card, seed))

    def _call(self, role: str, **files: File) -> Arrays:
        return self._send(role, self._read(**files))

    def _send(self, role: str, inputs: Inputs | InputError) -> Arrays:
        [outcome] = self._dispatcher(role).run([(None, inputs)])
        if outcome.error:
            raise outcome.error
        self._follow(outcome.model_version)
        return outcome.outputs

    def _dispatcher(self, role: str) -> Dispatcher:
        return Dispatcher([self._connection], self._card, role, self._pace, follow=partial(setattr, self, "_card"))

    def _follow(self, version: str) -> None:
        if version and version != str(self._card.model_version):
            self._card = self._connection.card()

    def _read(self, /, **files: File) -> dict[str, bytes] | InputError:
        limit = self._card.limits.max_file_bytes
        inputs = {}
        for name, file in files.items():
            try:
                length = len(file) if isinstance(file, bytes) else Path(file).stat().st_size
                if length > limit:
                    return InputError(
                        f"{name}: the file has {length:,} bytes and the limit (max_file_bytes) is {limit:,}"
                    )
                inputs[name] = file if isinstance(file, bytes) else Path(file).read_bytes()
            except OSError as error:
                return InputError(f"cannot read {error.filename}: {error.strerror}")
        return inputs
