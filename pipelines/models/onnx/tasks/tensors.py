"""The tasks' functions for PyTorch's tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dalidet.pipelines.tracing import rows_at


class TensorFunctions:
    def arange(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.float32)

    def cat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def cast(self, values: Tensor, dtype: str) -> Tensor:
        return values.to(getattr(torch, dtype))

    def length(self, values: Tensor, axis: int) -> int:
        return values.shape[axis]

    def rows_at(self, values: Tensor, indices: Tensor) -> Tensor:
        return rows_at(values, indices.long())
