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
from contextlib import suppress

from llguidance import LLTokenizer
from msgspec.msgpack import Decoder, decode

from saltern.engine.grammar import wire
from saltern.engine.grammar.matching import Matchers, build_trie
from saltern.engine.grammar.wire import Ask, Forget, Reply, Words

_NICENESS = 10  # of slow work, since the kernels want every core
_SLOW_MASKS = 3  # the first masks of an ordinary grammar may be slow too
_RENEWAL_S = 0.005

_Message = str | Ask | Forget
_MESSAGE: Decoder[_Message] = Decoder(_Message)


def main() -> None:
    """The vocabulary is on standard input. Each socket that arrives gets a process."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a draining engine still needs it
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none has to be waited for
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # so that an ask does not take the core from the thread that sent it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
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


class _Meter:
    """Times and limits the work for each reply.

    A step leaves the CPU's caches cold, and then a system call costs as much as a mask. So the
    limit is renewed, and the memory is read, only once some CPU time has gone by.
    """

    def __init__(self) -> None:
        self._last_s = time.thread_time()
        self._renew()

    def stamp(self, reply: Reply) -> Reply:
        now_s = time.thread_time()
        reply.cpu_s, self._last_s = now_s - self._last_s, now_s
        if now_s > self._due_s:
            self._renew()
        reply.peak_bytes = self._peak_bytes
        return reply

    def _renew(self) -> None:
        self._due_s = self._last_s + _RENEWAL_S
        signal.setitimer(signal.ITIMER_PROF, wire.MAX_CPU_S + _RENEWAL_S)  # it ends the process
        self._peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _serve(connection: socket.socket, trie: LLTokenizer) -> None:
    messages = _messages(connection)
    lark = next(messages)
    while isinstance(lark, str):
        lark = _serve_grammar(connection, trie, lark, messages)


def _serve_grammar(
    connection: socket.socket, trie: LLTokenizer, lark: str, messages: Iterator[_Message]
) -> str:
    """Return the next grammar's text."""
    connection.sendall(wire.framed(Reply([])))
    # Niceness belongs to a thread, and cannot be taken back.
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=(_NICENESS,)) as compiler:
        matchers, opening = compiler.submit(_compile, trie, lark).result()
    connection.sendall(wire.framed(opening))
    meter, slow_masks = _Meter(), 0
    while not isinstance(message := next(messages), str):
        if isinstance(message, Forget):
            matchers.forget(message.cursor)
            continue
        reply = meter.stamp(matchers.answer(message))
        connection.sendall(wire.framed(reply))
        if reply.cpu_s > wire.SLOW_S and (slow_masks := slow_masks + 1) == _SLOW_MASKS:
            os.nice(_NICENESS)
    return message


def _compile(trie: LLTokenizer, lark: str) -> tuple[Matchers, Reply]:
    meter = _Meter()
    matchers = Matchers(trie, lark)
    return matchers, meter.stamp(matchers.opening())


def _messages(connection: socket.socket) -> Iterator[_Message]:
    unread = bytearray()
    while data := connection.recv(wire.READ_BYTES):
        unread += data
        while unread and (payload := wire.take_frame(unread)) is not None:
            yield _MESSAGE.decode(payload)
    raise ConnectionResetError


if __name__ == "__main__":
    main()
