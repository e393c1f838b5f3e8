"""An engine whose model is sharded over processes of its own. Each gets every call."""

import io
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from sweeper.core.engine import (
    EngineFailed,
    LazyResults,
    Limit,
    OutOfMemory,
    Replay,
    Scores,
    Surprisals,
    TopKGradients,
    Written,
)
from sweeper.core.errors import InputError
from sweeper.core.problem import Alphabet, Floats, Ids, Problem, Tokens
from sweeper.engines.tensor_parallel.comm import CollectiveLog, ProcessGroup
from sweeper.engines.torch_engine import TorchEngine

LoadShard = Callable[[ProcessGroup, torch.device], TorchEngine]


class TensorParallelEngine:
    batches_in_flight = 2

    def __init__(self, load: LoadShard, cards: Sequence[int | None]) -> None:
        """`cards` has each rank's GPU, or None for the CPU."""
        self._numbers, self._alphabets = count(), dict[Alphabet, int]()
        self._connections: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        threads = max(1, torch.get_num_threads() // len(cards))
        self._folder = tempfile.TemporaryDirectory(prefix="sweeper-ranks-")
        rendezvous = Path(self._folder.name, Path(self._folder.name).name)
        try:
            CollectiveLog.create(rendezvous, len(cards))
            for rank in range(len(cards)):
                self._start().send((load, rank, list(cards), threads, rendezvous))
            self._replies()
        except BaseException:
            self.close()
            raise
        self.name: str = self._call("name")
        self.parameters: int = self._call("parameters")
        self.bulk_prompts: int | None = self._call("bulk_prompts")
        self.batch_tokens: int = self._call("batch_tokens")
        self.least_batch_tokens: int = self._call("least_batch_tokens")
        self.rounding: float = self._call("rounding")
        self.proves_misses: bool = self._call("proves_misses")
        self.prefix_weight: float = self._call("prefix_weight")
        if cards[0] is None:  # a rank on the CPU has done its work by the time that it answers
            self.batches_in_flight = 1

    def score(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        return self._batch("score", batch)

    def score_bulk(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        return self._batch("score_bulk", batch)

    def decode(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Scores]:
        return self._batch("decode", batch)

    def write(self, batch: Sequence[tuple[Problem, Ids, Limit]]) -> Sequence[Written]:
        return self._batch("write", batch)

    def write_alone(self, batch: Sequence[tuple[Problem, Ids, Limit]]) -> Sequence[Written]:
        return self._batch("write_alone", batch)

    def surprisals(self, batch: Sequence[tuple[Problem, Ids]]) -> Sequence[Surprisals]:
        return self._batch("surprisals", batch)

    def swaps(self, batch: Sequence[tuple[Problem, Ids, int]]) -> Sequence[TopKGradients]:
        return self._batch("swaps", batch)

    def replay(self, batch: Sequence[tuple[Problem, Tokens]]) -> Sequence[Replay]:
        return self._batch("replay", batch)

    def replay_alone(self, batch: Sequence[tuple[Problem, Tokens]]) -> Sequence[Replay]:
        return self._batch("replay_alone", batch)

    def likeliest(self, batch: Sequence[tuple[Tokens, int]]) -> Sequence[tuple[Ids, Floats]]:
        return self._batch("likeliest", batch)

    def neighbours(self, batch: Sequence[tuple[Problem, int, int]]) -> Sequence[Ids]:
        return self._batch("neighbours", batch)

    def activations(self, batch: Sequence[tuple[Ids]]) -> Sequence[Floats]:
        return self._batch("activations", batch)

    def shortlist(self, batch: Sequence[tuple[Problem, Ids, Floats, int]]) -> Sequence[list[Ids]]:
        return self._batch("shortlist", batch)

    def ask_each(self, name: str, *arguments: Any) -> list[Any]:
        """Each rank's answer to a call of its own engine."""
        return [answer for _, answer in self._exchange(next(self._numbers), name, arguments)]

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.communicate()
        for connection in self._connections:
            connection.close()
        self._processes, self._connections = [], []
        self._folder.cleanup()

    def _start(self) -> Connection:
        loopback = "lo0" if sys.platform == "darwin" else "lo"  # a group never spans nodes
        environment = {
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        ours, theirs = socket.socketpair()
        with theirs:
            command = [
                sys.executable,
                "-P",
                "-m",
                "sweeper.engines.tensor_parallel.worker",
                str(theirs.fileno()),
            ]
            self._processes.append(
                subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=2,
                    pass_fds=[theirs.fileno()],
                    env=environment,
                )
            )
        self._connections.append(Connection(ours.detach()))
        return self._connections[-1]

    def _batch(self, name: str, batch: Sequence[Any]) -> Sequence[Any]:
        state, answers = self._exchange(number := next(self._numbers), name, (list(batch),))[0]
        return (
            LazyResults(lambda: self._call("read", number)) if state == "later" else list(answers)
        )

    def _call(self, name: str, *arguments: Any) -> Any:
        return self.ask_each(name, *arguments)[0]

    def _exchange(self, number: int, name: str, arguments: Any) -> list[tuple[str, Any]]:
        buffer = io.BytesIO()
        _Sender(buffer, self._alphabets).dump((number, name, arguments))
        for connection in self._connections:
            with suppress(OSError):  # a rank that has died is named when its reply is awaited
                connection.send_bytes(buffer.getvalue())
        replies = self._replies()
        if replies[0][0] == "out of memory":
            raise OutOfMemory
        return replies

    def _replies(self) -> list[tuple[str, Any]]:
        """From all at once, since a rank that has failed leaves the others waiting for it."""
        replies: dict[Any, tuple[str, Any]] = {}
        if not self._connections:
            raise EngineFailed("the ranks have ended")
        while waiting := [end for end in self._connections if end not in replies]:
            ready = wait(waiting)
            for connection in [end for end in waiting if end in ready]:
                rank = self._connections.index(connection)
                try:
                    state, answer = replies[connection] = connection.recv()
                except (EOFError, OSError):
                    state, answer = "failed", f"it died with status {self._processes[rank].wait()}"
                if state in ("failed", "refused"):
                    self.close()
                    raise (
                        InputError(answer)
                        if state == "refused"
                        else EngineFailed(f"rank {rank}: {answer}")
                    )
        return [replies[connection] for connection in self._connections]


class _Sender(pickle.Pickler):
    """An alphabet is as large as the vocabulary, and caches go by its identity: send it once."""

    def __init__(self, file: io.BytesIO, sent: dict[Alphabet, int]) -> None:
        super().__init__(file)
        self._sent = sent

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, Alphabet):
            return None
        arrays = None if obj in self._sent else (obj.ids, obj.bank)
        return self._sent.setdefault(obj, len(self._sent)), arrays


class Receiver:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._alphabets = connection, dict[int, Alphabet]()

    def __call__(self) -> Any:
        alphabets = self._alphabets

        class Reader(pickle.Unpickler):
            def persistent_load(self, pid: Any) -> Alphabet:
                number, arrays = pid
                if arrays is not None:
                    alphabets[number] = Alphabet(*arrays)
                return alphabets[number]

        return Reader(io.BytesIO(self._connection.recv_bytes())).load()
