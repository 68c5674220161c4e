"""One conversation: its history, and the turns that add to it."""

import time
from contextlib import closing

from saltern.contracts.errors import SalternError
from saltern.launch.commands.chat.screen import Screen
from saltern.launch.commands.chat.speaker import Ending, Messages, Piece, Speaker

# As saltern, vLLM and llama.cpp word a prompt that is too long.
_OVERFLOW = ("maximum context length", "context size")

Turn = tuple[str, str]  # a question and its answer


class Session:
    def __init__(self, speaker: Speaker, screen: Screen, system: str | None) -> None:
        self._speaker = speaker
        self._screen = screen
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Turn] = []
        self._unanswered: str | None = None

    def ask(self, question: str) -> None:
        """An answer that is stopped or broken off stays in the history, as far as it came."""
        self._answer(question, self._turns)

    def retry(self) -> None:
        if self._unanswered is not None:
            self.ask(self._unanswered)
        elif self._turns:
            self._answer(self._turns[-1][0], self._turns[:-1])
        else:
            self._screen.warn("There is nothing to retry.")

    def clear(self) -> None:
        self._turns, self._unanswered = [], None

    def _answer(self, question: str, history: list[Turn]) -> None:
        """The history changes only once an answer has text, so a refusal loses nothing."""
        replacing, offered = history is not self._turns, len(history)
        self._unanswered = None if replacing else question
        said: list[str] = []
        try:
            while True:
                try:
                    self._stream(self._messages(history, question), said)
                    return
                except SalternError as error:
                    if said or not history or not any(each in str(error) for each in _OVERFLOW):
                        raise
                # Half at once, since every cut makes the engine read the rest again.
                history = history[(len(history) + 1) // 2 :]
        finally:
            self._screen.end_line()
            if text := "".join(said):
                self._turns, self._unanswered = [*history, (question, text)], None
                if len(history) < offered:
                    self._screen.warn("The context was full, so the oldest turns are left out.\n")

    def _messages(self, history: list[Turn], question: str) -> Messages:
        texts = [*(text for turn in history for text in turn), question]
        roles = ("user", "assistant")
        return self._opening + [
            {"role": roles[place % 2], "content": text} for place, text in enumerate(texts)
        ]

    def _stream(self, messages: Messages, said: list[str]) -> None:
        started, first = time.perf_counter(), None
        with closing(self._speaker.answer(messages)) as answer:
            for item in answer:
                first = first or time.perf_counter()
                said.append(item.text if isinstance(item, Piece) and not item.reasoning else "")
                if isinstance(item, Piece):
                    self._screen.show(item)
                else:
                    if not any(said):
                        why = "reached the length limit" if item.cut else "stopped"
                        self._screen.warn(f"The model {why} before it gave an answer.")
                    self._report(item, first - started, time.perf_counter() - first)

    def _report(self, ending: Ending, first_token_s: float, rest_s: float) -> None:
        facts = [f"first token in {first_token_s:.2f} s"]
        if ending.tokens is not None and ending.tokens > 1:
            rate = (ending.tokens - 1) / rest_s
            facts[:0] = f"{ending.tokens} tokens", f"{rate:.1f} tokens/s"
        if ending.cut:
            facts.append("cut at the length limit")
        self._screen.remark(", ".join(facts) + "\n")
