"""Moves tensors between the ranks of a process group."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

#: Waits for a transfer, and gives what came. On a GPU the current stream waits, not the host.
Arrival = Callable[[], Sequence[Tensor]]

_NEVER_SENT_TAG = 2**31 - 1
_TIME_TO_FINISH = timedelta(seconds=10)


class Group:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError(
                "there is no process group; call torch.distributed.init_process_group first"
            )
        outsiders_handle: object = dist.GroupMember.NON_GROUP_MEMBER
        if group == outsiders_handle:
            raise ValueError(f"group does not include this process, rank {dist.get_rank()}")
        if not isinstance(group, dist.ProcessGroup | None):
            raise TypeError(f"group is a {type(group).__name__}; it must be a ProcessGroup or None")
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.global_ranks = [
            rank if group is None else dist.get_global_rank(group, rank)
            for rank in range(self.size)
        ]
        #: By type of device.
        self.backends = dict(
            entry.split(":") for entry in dist.get_backend_config(group).split(",")
        )
        self._unfinished: list[dist.Work] = []

    def pass_on(self, tensors: Sequence[Tensor]) -> Arrival:
        """Starts to send contiguous tensors to the next rank, and to receive the previous one's."""
        received = [torch.empty_like(tensor) for tensor in tensors]
        following, previous = (self.global_ranks[(self.rank + way) % self.size] for way in (1, -1))
        # In one batch, or NCCL's sends would all wait for receives that are queued behind them.
        operations = [dist.P2POp(dist.isend, x, following, self._group) for x in tensors]
        operations += [dist.P2POp(dist.irecv, x, previous, self._group) for x in received]
        with _explaining_lost_ranks():
            transfers = dist.batch_isend_irecv(operations)
        self._unfinished += transfers

        def arrival() -> Sequence[Tensor]:
            with _explaining_lost_ranks():
                for transfer in transfers:
                    self._unfinished.remove(transfer)
                    transfer.wait()
            # Only now may the memory that was sent be used again.
            operations.clear()
            transfers.clear()
            return received

        return arrival

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor. It travels as bytes, since back ends lack some types."""
        own = tensor.resolve_conj().resolve_neg().contiguous()
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        if own.numel():
            with _explaining_lost_ranks():
                dist.all_gather([_bytes_of(x) for x in gathered], _bytes_of(own), self._group)
        return gathered

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Passes a failure on to the ranks that would otherwise go on waiting for this one."""
        try:
            yield
        except BaseException:
            if self.backends.get("cpu") == "gloo":
                self._close_gloo_connections()
            raise

    def _close_gloo_connections(self) -> None:
        # Gloo does not wake a rank whose send was under way when its connection closed.
        while self._unfinished:
            with suppress(RuntimeError):
                self._unfinished.pop().wait(_TIME_TO_FINISH)
        # It has no call to close them, but closes all when a wait on an open one times out.
        for peer in set(self.global_ranks) - {dist.get_rank()}:
            with suppress(RuntimeError):
                byte = torch.empty(1, dtype=torch.uint8, device="cpu")
                if transfer := dist.irecv(byte, peer, self._group, _NEVER_SENT_TAG):
                    transfer.wait(timedelta(milliseconds=1))


def _bytes_of(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


@contextmanager
def _explaining_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            "a transfer failed, most likely because another rank has died, failed or not made "
            f"this call; the process group cannot be used again. {error}"
        ) from error
