"""`saltern chat`: answers a person at a terminal, or one message from a pipe."""

import codecs
import dataclasses
import errno
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from saltern.contracts.errors import InvalidRequest, SalternError
from saltern.contracts.limits import MAX_BODY_BYTES
from saltern.contracts.options import DEFAULT_MODEL, ChatOptions, EngineOptions, ModelOptions
from saltern.launch.commands.api_client import Target
from saltern.launch.commands.chat.screen import Screen, Unwritable
from saltern.launch.commands.chat.session import Session
from saltern.launch.commands.chat.speaker import RemoteSpeaker, Speaker

_SAMPLING = ("temperature", "top_p", "max_tokens", "seed")
_HELP = '''\
Enter sends. Alt-Enter or a closing backslash starts a new line, and so does Enter between """.
Up and Down bring back earlier messages. Ctrl-C stops an answer.
  /retry   answer the last message again
  /clear   start a new conversation
  /exit    leave, as Ctrl-D does
'''


def chat(
    model: str | None,
    options: ChatOptions,
    model_options: ModelOptions,
    engine_options: EngineOptions,
) -> int:
    if None in (sys.stdin, sys.stdout, sys.stderr):
        raise SalternError("Standard input, output or error is closed. Give it /dev/null instead.")
    piped = None if sys.stdin.isatty() else _read_pipe()
    screen = Screen()
    for handler in logging.getLogger().handlers:
        handler.addFilter(screen.make_room)
    try:
        with _speaker(model, options, model_options, engine_options) as speaker:
            session = Session(speaker, screen, options.system)
            if piped is not None:
                session.ask(piped)
            else:
                screen.remark(f"Chatting with {speaker.name}. /help lists the keys; Ctrl-D leaves.")
                _converse(session, screen)
    except Unwritable as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
        if error.errno == errno.EPIPE:  # as after `| head`
            return 128 + signal.SIGPIPE
        raise SalternError(f"Cannot write the answer: {error.strerror}.") from None
    return 0


@contextmanager
def _speaker(
    model: str | None,
    options: ChatOptions,
    model_options: ModelOptions,
    engine_options: EngineOptions,
) -> Iterator[Speaker]:
    settings = {name: value for name in _SAMPLING if (value := vars(options)[name]) is not None}
    if options.url is not None:
        yield RemoteSpeaker(Target(url=options.url, model=model, api_key=options.api_key), settings)
        return
    from saltern.launch.commands.chat.local import LocalSpeaker
    from saltern.launch.library.llm import LLM

    logging.getLogger("saltern").setLevel(logging.WARNING)
    keywords = dataclasses.asdict(model_options) | dataclasses.asdict(engine_options)
    with LLM(model or DEFAULT_MODEL, engine_in_worker_process=True, **keywords) as llm:
        yield LocalSpeaker(llm.served, settings)


def _read_pipe() -> str:
    data = sys.stdin.buffer.read(MAX_BODY_BYTES + 1)
    if len(data) > MAX_BODY_BYTES:
        raise InvalidRequest(f"Standard input holds over {MAX_BODY_BYTES} bytes, the limit.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"Standard input is not UTF-8 or UTF-16 text: {error}") from None
    if not text.strip():
        raise InvalidRequest("Standard input is empty. Pipe a message in, or run in a terminal.")
    return text.strip("\n")


def _converse(session: Session, screen: Screen) -> None:
    from saltern.launch.commands.chat.keyboard import typed_messages

    for text in typed_messages():
        try:
            match text.strip():
                case "":
                    screen.remark("Type a message, or Ctrl-D to leave.")
                case "/exit" | "/quit" | "/bye":
                    return
                case "/clear":
                    session.clear()
                    screen.remark("This is a new conversation.")
                case "/retry":
                    session.retry()
                case command if re.fullmatch(r"/(\?|[a-z]+)", command):
                    screen.warn(_HELP)
                case _:
                    session.ask(text)
        except KeyboardInterrupt:
            screen.remark("Stopped.\n")
        except SalternError as error:
            screen.warn(f"error: {error}\n")
