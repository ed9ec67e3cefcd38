"""The client for single images in asyncio, which runs a `Detector` on threads."""

import asyncio
import itertools
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Self

from dalidet.client.detector import DetectionsOrError, Detector, File, check_several, opened_document
from dalidet.client.frames import ArrayOrImage
from dalidet.client.rpc.connection import DEFAULT_URL, Access, Inputs
from dalidet.client.rpc.dispatcher import DEFAULT_TIMEOUT_S
from dalidet.data.documents import Page
from dalidet.detections import Detections
from dalidet.errors import DalidetError, InputError

_TILED_AT_ONCE = 2  # pictures: one is decoded while the tiles of the other keep the server busy


class AsyncDetector:
    """`Detector` for asyncio, with the same retries and errors. It connects in `async with`, or at the first call.

    Files are read, frames packed and answers awaited on threads, so the loop is never blocked. Calls beyond
    what the server can queue wait their turn. Cancelling a call withdraws its requests and ends its retries.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        name: str = "",
        timeout_s: float = DEFAULT_TIMEOUT_S,
        access: Access | None = None,
    ) -> None:
        self._connect = partial(Detector, url, name=name, timeout_s=timeout_s, access=access)
        self._connecting: Future[Detector] | None = None
        self._connector = ThreadPoolExecutor(1, "dalidet-connect")
        self._senders: ThreadPoolExecutor | None = None
        self._tiling = asyncio.Semaphore(_TILED_AT_ONCE)
        self._calls: set[threading.Event] = set()  # the means to cancel each
        self._is_closed = False

    async def __aenter__(self) -> Self:
        try:
            await self._connected()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels the calls that are under way."""
        self._is_closed = True
        for cancel in self._calls:
            cancel.set()
        await asyncio.to_thread(self._release)

    @property
    def class_names(self) -> dict[int, str]:
        """As `Detector.class_names`, once connected."""
        if not (self._connecting and self._connecting.done()):
            raise InputError("the class names come from the server; enter `async with` or await a call first")
        return self._connecting.result().class_names

    async def detect(self, image: File | ArrayOrImage, *, tile: bool = False) -> Detections:
        """As `Detector.detect`. Leave an array unchanged until the call returns."""
        answer = await self._answer(partial((await self._connected())._picture, image), tile)
        if isinstance(answer, DalidetError):
            raise answer
        return answer

    async def detect_many(
        self, images: Iterable[File | ArrayOrImage] | AsyncIterable[File | ArrayOrImage], *, tile: bool = False
    ) -> AsyncGenerator[DetectionsOrError, None]:
        """As `Detector.detect_many`. An answer is yielded when it is due, even while `images` waits for its next."""
        check_several(images)
        detector = await self._connected()
        room = asyncio.Semaphore(_TILED_AT_ONCE if tile else detector._pace.concurrency)
        calls: asyncio.Queue[asyncio.Task[DetectionsOrError] | None] = asyncio.Queue()

        async def feed() -> None:
            async for image in images if isinstance(images, AsyncIterable) else _off_the_loop(images):
                # Read before the next is asked for, since a camera may write it into the same array.
                inputs = await asyncio.to_thread(detector._picture, image)
                await room.acquire()
                calls.put_nowait(asyncio.create_task(self._answer(inputs, tile)))

        feeder = asyncio.create_task(feed())
        feeder.add_done_callback(lambda _: calls.put_nowait(None))
        try:
            while call := await calls.get():
                yield await call
                room.release()
            await feeder  # raises what `images` raised
        finally:
            left = [feeder, *filter(None, (calls.get_nowait() for _ in range(calls.qsize())))]
            for task in left:
                task.cancel()
            await asyncio.gather(*left, return_exceptions=True)

    async def detect_pages(
        self, document: File, *, dpi: int | None = None, tile: bool = False
    ) -> AsyncGenerator[tuple[Page, Detections], None]:
        """As `Detector.detect_pages`, with one page under way at a time."""
        card = (await self._connected()).card
        with ExitStack() as stack:
            opened = await asyncio.to_thread(stack.enter_context, opened_document(document, card, dpi))
            for number in range(1, len(opened) + 1):
                try:
                    page = await asyncio.to_thread(opened.page, number)
                    found = await self.detect(page.file, tile=tile)
                except DalidetError as error:
                    raise type(error)(f"page {number}: {error}") from None
                yield page, found

    async def _connected(self) -> Detector:
        self._check_open()
        if not self._connecting or (self._connecting.done() and self._connecting.exception()):
            self._connecting = self._connector.submit(self._connect)
        if self._connecting.done():
            return self._connecting.result()
        return await asyncio.shield(asyncio.wrap_future(self._connecting))  # other calls wait for it too

    async def _answer(
        self, inputs: Inputs | InputError | Callable[[], Inputs | InputError], tile: bool
    ) -> DetectionsOrError:
        """Inputs that are still to be read are read when their turn has come, which bounds the memory."""
        detector, cancel = await self._connected(), threading.Event()

        def send() -> DetectionsOrError:
            [outcome] = detector._outcomes("detect", [(0, inputs() if callable(inputs) else inputs)], tile, cancel)
            return outcome.error or detector._detections(outcome.outputs)

        async with self._tiling if tile else nullcontext():
            self._check_open()
            self._senders = self._senders or ThreadPoolExecutor(detector._pace.concurrency, "dalidet-send")
            self._calls.add(cancel)
            try:
                return await asyncio.wrap_future(self._senders.submit(send))
            finally:
                cancel.set()
                self._calls.discard(cancel)

    def _check_open(self) -> None:
        if self._is_closed:
            raise InputError("this AsyncDetector is closed; make a new one")

    def _release(self) -> None:
        if self._senders:
            self._senders.shutdown(cancel_futures=True)
        self._connector.shutdown(wait=False)
        if self._connecting:
            self._connecting.add_done_callback(lambda done: None if done.exception() else done.result().close())


async def _off_the_loop(images: Iterable[File | ArrayOrImage]) -> AsyncIterator[File | ArrayOrImage]:
    """A plain iterator may block, as a video reader does."""
    rest = iter(images)
    while taken := await asyncio.to_thread(lambda: list(itertools.islice(rest, 1))):
        yield taken[0]
