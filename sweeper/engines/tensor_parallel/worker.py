"""One process of a tensor-parallel group. `engine.py` starts it, and it ends with its starter."""

import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any


def serve(connection: Connection) -> None:
    import torch
    import torch.distributed as dist

    from sweeper.core.engine import LazyResults, OutOfMemory
    from sweeper.engines.tensor_parallel.comm import ProcessGroup
    from sweeper.engines.tensor_parallel.engine import Receiver

    receive = Receiver(connection)
    load, rank, cards, threads, rendezvous = receive()
    torch.set_num_threads(threads)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=len(cards))
    device, on_devices = torch.device("cpu"), None
    if cards[rank] is not None:
        torch.cuda.set_device(device := torch.device("cuda", cards[rank]))
        if len(set(cards)) == len(cards):  # NCCL refuses two ranks on one card
            on_devices = dist.new_group(backend="nccl")
    engine = load(ProcessGroup(rank, len(cards), on_devices, rendezvous), device)
    connection.send(("done", None))
    unread: dict[int, Any] = {}
    while True:
        number, name, arguments = receive()
        if name == "read":
            answers = list(unread.pop(arguments[0]))
            connection.send(("done", answers if rank == 0 else None))
            continue
        try:
            answer = getattr(engine, name)
            answer = answer(*arguments) if callable(answer) else answer
        except OutOfMemory:
            connection.send(("out of memory", None))
            continue
        if isinstance(answer, LazyResults):
            unread[number] = answer
            connection.send(("later", None))
        else:
            connection.send(("done", answer))


def _end_with_starter() -> None:
    sys.stdin.read()  # returns when its end of the pipe closes, however it died
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_starter, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    try:
        serve(connection)
    except EOFError:
        pass
    except Exception as error:
        from sweeper.core.errors import InputError

        refused = isinstance(error, InputError)
        connection.send(("refused", str(error)) if refused else ("failed", traceback.format_exc()))
    os._exit(1)


if __name__ == "__main__":
    main()
