"""A loader for the tests of what it reads, and in which order."""

import functools

from dalidet.loader import Loader
from tests.support.servers import SPARING

# On a GPU, each would take seconds to open its three JPEG decoders, of which a GPU has room for only some dozens.
sparing_loader = functools.partial(Loader, device=SPARING)
