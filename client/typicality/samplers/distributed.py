"""Data-parallel training: each rank's shard of a batch, and the exchange of values between ranks."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.types import Array
from typicality.errors import InputError

type GatherFunction = Callable[[Array], ArrayLike]


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank among the processes that split each batch.

    Attributes:
        group: Their torch process group, if it is not the default one.
        gather: Without torch, a function that maps this rank's array to all ranks', stacked in rank order.
    """

    rank: int = 0
    world_size: int = 1
    group: Any = None
    gather: GatherFunction | None = None

    @classmethod
    def from_torch(cls, group: Any = None) -> DistributedContext:
        """Return the context of a torch process group, or SINGLE_PROCESS if none is initialized."""
        distributed = _get_torch_distributed()
        if distributed is None:
            return SINGLE_PROCESS
        return cls(distributed.get_rank(group), distributed.get_world_size(group), group)

    def get_shard_slice(self, batch_size: int, group_size: int) -> slice:
        """Return this rank's slice of a batch, split at multiples of `group_size`. It can be empty."""
        group_count = -(-batch_size // group_size)
        start = -(-group_count * self.rank // self.world_size) * group_size
        stop = -(-group_count * (self.rank + 1) // self.world_size) * group_size
        return slice(min(start, batch_size), min(stop, batch_size))

    def get_max_shard_size(self, batch_size: int, group_size: int) -> int:
        """Return an upper bound on the size of every rank's shard."""
        return -(-batch_size // (group_size * self.world_size)) * group_size

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's JSON-serializable `value`, or only this rank's without a torch group."""
        if self.world_size == 1 or not self._has_torch_group():
            return [value]
        # Use the group's key-value store. A collective would need a device before any loss provides one,
        # and under NCCL the current device is cuda:0 on every rank unless the program has set it.
        store = (self.group or _get_torch_distributed().group.WORLD).get_group_store()
        call_count = store.add(f"typicality/calls/{self.rank}", 1)
        keys = [f"typicality/{call_count}/{rank}" for rank in range(self.world_size)]
        store.set(keys[self.rank], json.dumps(value))
        return [json.loads(store.get(key)) for key in keys]

    def all_gather_columns(self, rows: Any, columns: Sequence[Any], width: int) -> tuple[Any, Any]:
        """Gather all ranks' rows and values in one exchange. Tensors stay on their device.

        Args:
            rows: This rank's row indices.
            columns: Vectors with one value per row.
            width: The length to which each rank's part is padded with NaN.

        Returns:
            The rows, and the values as a matrix of shape (len(columns), world_size * width).
        """
        if len(rows) > width:
            raise InputError(
                f"update takes this rank's shard of a batch: at most {width} rows, not {len(rows)}"
            )
        if self.gather is not None:
            local = np.zeros((1 + len(columns), width), np.int32)  # 32 bits, which JAX does not convert
            local[0, : len(rows)] = rows
            values = local[1:].view(np.float32)
            values[:] = np.nan
            values[:, : len(rows)] = columns
            gathered = np.concatenate(np.asarray(self.gather(local), np.int32), axis=1)
            return gathered[0], gathered[1:].view(np.float32)
        if not self._has_torch_group():
            raise InputError(
                f"the {self.world_size} ranks cannot exchange their losses: "
                "pass gather= or group= to sampler.shard"
            )
        return self._all_gather_tensors(rows, columns, width)

    def _all_gather_tensors(self, rows: Any, columns: Sequence[Any], width: int) -> tuple[Any, Any]:
        torch = sys.modules["torch"]
        device = self._select_device(torch.as_tensor(columns[0]).device)
        local = torch.zeros((1 + len(columns), width), dtype=torch.int32, device=device)
        local[0, : len(rows)].copy_(torch.as_tensor(rows), non_blocking=True)
        values = local[1:].view(torch.float32).fill_(torch.nan)
        for i, column in enumerate(columns):
            values[i, : len(rows)].copy_(torch.as_tensor(column), non_blocking=True)
        parts = [torch.empty_like(local) for _ in range(self.world_size)]
        _get_torch_distributed().all_gather(parts, local, group=self.group)
        gathered = torch.cat(parts, dim=1)
        return gathered[0], gathered[1:].view(torch.float32)

    def _select_device(self, loss_device: Any) -> Any:
        """Return `loss_device` if the group has a backend for it, and otherwise a device that has one."""
        distributed = _get_torch_distributed()
        # For example "cpu:gloo,cuda:nccl". get_backend returns "undefined" for init_process_group().
        device_types = [pair.split(":")[0] for pair in distributed.get_backend_config(self.group).split(",")]
        if loss_device.type in device_types:
            return loss_device
        return (self.group or distributed.group.WORLD).bound_device_id or device_types[0]

    def _has_torch_group(self) -> bool:
        return DistributedContext.from_torch(self.group) == self


SINGLE_PROCESS = DistributedContext()


def is_accelerate_sharding() -> bool:
    """Whether Accelerate runs several processes, and therefore shards any DataLoader that it prepares."""
    state = sys.modules.get("accelerate.state")
    return state is not None and state.PartialState._shared_state.get("num_processes", 1) > 1


def _get_torch_distributed() -> Any:
    module = sys.modules.get("torch.distributed")  # already imported if a process group exists
    return module if module and module.is_available() and module.is_initialized() else None
