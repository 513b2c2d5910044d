"""Collective operations for data-parallel training. Without a process group, the rank is 0 and the world size 1."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor


@contextmanager
def join_process_group(rendezvous: dist.Store, rank: int, world_size: int, use_nccl: bool = False) -> Iterator[None]:
    """Join a process group through the store `rendezvous`. `use_nccl` requires a dedicated GPU for each worker."""
    dist.init_process_group("nccl" if use_nccl else "gloo", store=rendezvous, rank=rank, world_size=world_size)
    yield
    dist.barrier()  # wait until rank 0 has written the weights
    dist.destroy_process_group()


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def all_reduce_mean(values: Tensor) -> Tensor:
    """Return the mean of `values` over all workers. With several workers, `values` is overwritten by the sum."""
    if get_world_size() > 1:
        dist.all_reduce(values)
    return values / get_world_size()


def all_gather_rows(rows: Tensor) -> Tensor:
    """Concatenate the `rows` of all workers, differentiably, for a loss that every worker computes in full."""
    if get_world_size() == 1:
        return rows
    shards = [torch.empty_like(rows) for _ in range(get_world_size())]
    dist.all_gather(shards, rows.detach().contiguous())
    # A worker backpropagates only through its local rows, and DDP averages gradients, so scale them by the world size.
    shards[get_rank()] = shards[get_rank()] + get_world_size() * (rows - rows.detach())
    return torch.cat(shards)
