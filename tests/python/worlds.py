"""Processes that form a group on loopback, and stay to run many functions."""

import io
import multiprocessing
import os
from datetime import timedelta

import torch
import torch.distributed as dist

# Only a hang takes this long. Gloo's own limit is longer, so that it cannot pass for an answer.
PATIENCE = timedelta(minutes=3)
DIED = "died"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "tilewise.distributed"])


def _send(connection, message):
    """This copies tensors, which `send` would put in shared memory."""
    torch.save(message, buffer := io.BytesIO())
    connection.send_bytes(buffer.getvalue())


def _receive(connection):
    return torch.load(io.BytesIO(connection.recv_bytes()), weights_only=False)


def _serve(rank, size, backend, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if "nccl" in backend:
        torch.cuda.set_device(rank)
    dist.init_process_group(
        backend, init_method=store.as_uri(), rank=rank, world_size=size, timeout=10 * PATIENCE
    )
    while True:
        function, arguments = _receive(connection)
        try:
            result = function(*arguments)
        except Exception as error:
            result = error
        _send(connection, result)


class World:
    def __init__(self, size, folder, backend="gloo"):
        self.size = size
        self._connections, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = rank, size, backend, folder / "store", theirs
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._connections.append(ours)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()

    def outcomes(self, function, *arguments):
        """What the function returned or raised on each rank, or DIED."""
        for connection in self._connections:
            _send(connection, (function, arguments))
        return [self._outcome(rank) for rank in range(self.size)]

    def results(self, function, *arguments):
        outcomes = self.outcomes(function, *arguments)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            assert outcome is not DIED
        return outcomes

    def _outcome(self, rank):
        if not self._connections[rank].poll(PATIENCE.total_seconds()):
            self.__exit__()
            raise TimeoutError(f"rank {rank} hangs")
        try:
            return _receive(self._connections[rank])
        except EOFError:
            return DIED
