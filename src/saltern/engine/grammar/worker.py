"""The process that holds the vocabulary's trie, and forks a process for each grammar.

Threads would not do. A small grammar can take minutes to compile, overflow the stack, or hold the
GIL while it takes a token, and only a process can be given limits and be ended.
"""

import gc
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLTokenizer
from msgspec.msgpack import Decoder, decode

from saltern.engine.grammar import wire
from saltern.engine.grammar.matching import Matchers, build_trie
from saltern.engine.grammar.wire import Ask, Forget, Reply, Words

_NICENESS = 10  # of slow work, since the kernels want every core
_SLOW_MASK_S = 0.02
_SLOW_MASKS = 3  # the first masks of an ordinary grammar may be slow too
_MESSAGE: Decoder[Ask | Forget] = Decoder(Ask | Forget)


def main() -> None:
    """The vocabulary is on standard input. Each socket that arrives gets a process."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a draining engine still needs it
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none has to be waited for
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    trie = build_trie(decode(sys.stdin.buffer.read(), type=Words))
    gc.freeze()  # a collection in a child would copy every page that it looked at
    engine = socket.socket(fileno=int(sys.argv[1]))
    while descriptors := socket.recv_fds(engine, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                engine.close()
                _run_child(connection, trie)


def _run_child(connection: socket.socket, trie: LLTokenizer) -> None:
    try:
        threading.Thread(target=_exit_on_hang_up, args=(connection,), daemon=True).start()
        _limit_memory()
        _serve(connection, trie)
    except ConnectionError:
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _exit_on_hang_up(connection: socket.socket) -> None:
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _limit_memory() -> None:
    given, _ = resource.getrlimit(resource.RLIMIT_DATA)
    if given == resource.RLIM_INFINITY or given > wire.MAX_MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (wire.MAX_MEMORY_BYTES, wire.MAX_MEMORY_BYTES))


def _serve(connection: socket.socket, trie: LLTokenizer) -> None:
    connection.sendall(wire.framed(Reply([])))
    frames = _frames(connection)
    lark = decode(next(frames), type=str)
    started_s = _start_clock()
    # Niceness belongs to a thread, and cannot be taken back.
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=(_NICENESS,)) as compiler:
        matchers = compiler.submit(Matchers, trie, lark).result()
        _send(connection, compiler.submit(matchers.opening).result(), started_s)
    slow_masks = 0
    for message in map(_MESSAGE.decode, frames):
        if isinstance(message, Forget):
            matchers.forget(message.cursor)
            continue
        started_s = _start_clock()
        reply = matchers.answer(message)
        _send(connection, reply, started_s)
        if reply.cpu_s > _SLOW_MASK_S and (slow_masks := slow_masks + 1) == _SLOW_MASKS:
            os.nice(_NICENESS)


def _frames(connection: socket.socket) -> Iterator[bytes]:
    with connection.makefile("rb") as stream:
        while len(header := stream.read(wire.LENGTH.size)) == wire.LENGTH.size:
            (size,) = wire.LENGTH.unpack(header)
            if len(payload := stream.read(size)) < size:
                break
            yield payload
    raise ConnectionResetError


def _start_clock() -> float:
    signal.setitimer(signal.ITIMER_PROF, wire.MAX_CPU_S)  # its signal ends the process
    return time.thread_time()


def _send(connection: socket.socket, reply: Reply, started_s: float) -> None:
    reply.cpu_s = time.thread_time() - started_s
    reply.peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    connection.sendall(wire.framed(reply))


if __name__ == "__main__":
    main()
