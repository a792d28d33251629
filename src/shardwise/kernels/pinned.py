"""Pinned host memory of an exact size. PyTorch rounds each block up to a power of two, and never gives it back."""

import mmap
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardwise.errors import RunError


class _Pages(mmap.mmap):
    unpin: Callable[[], object] | None = None

    def __del__(self) -> None:
        if self.unpin:
            self.unpin()


def pinned_zeros(count: int, dtype: torch.dtype) -> Tensor:
    """For what lives as long as the trainer: pinning is slow, and nothing keeps it alive for a copy in flight."""
    if not count:
        return torch.zeros(0, dtype=dtype)
    pages = _Pages(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    zeros, runtime = torch.frombuffer(pages, dtype=dtype), torch.cuda.cudart()
    if status := int(runtime.cudaHostRegister(zeros.data_ptr(), zeros.nbytes, 0)):
        raise RunError(
            f"the host cannot pin {zeros.nbytes / 2**30:.3g} GiB more (CUDA error {status}) for checkpoints or "
            "layout.offload; give the job the host memory that `shardwise plan` names, or use more nodes"
        )
    pages.unpin = partial(runtime.cudaHostUnregister, zeros.data_ptr())
    return zeros
