"""Serve an object detector on Triton with DALI, and prove that it is as accurate as its checkpoint.

The public names are those in `__all__` here and in `client`, `loader`, `pipelines` and `server`.
"""

from dalidet.errors import DalidetError, InputError, ServerError

__version__ = "0.3.0"
__all__ = ["DalidetError", "InputError", "ServerError", "__version__"]
