"""What a caller has received of one request: all that another engine needs to continue it."""

from dataclasses import replace

from saltern.contracts.encoding import Encoded, EncodeRequest
from saltern.contracts.request import ACCEPTED, Delivered, Delta, Request, Resume, SpecDecCounters


class Journal:
    def __init__(self, request: Request) -> None:
        resume = request.resume
        self.accepted = False
        self._request = request
        self._prompt_reported = resume is not None and resume.prompt_reported
        # All by choice. They fill as deltas come, since `n` has not been checked yet.
        earlier = dict(enumerate(resume.choices if resume else ()))
        self._tokens = {choice: list(each.tokens) for choice, each in earlier.items()}
        self._finished = {choice for choice, each in earlier.items() if each.finished}
        self._drafts: dict[int, SpecDecCounters] = {}
        self._earlier_drafts: dict[int, SpecDecCounters] = {}  # each engine counts from zero

    def next_try(self, *, suspect: bool) -> Request:
        """The request that gives just what the caller still lacks."""
        if not self.accepted and not suspect:
            return self._request
        self._earlier_drafts = self._drafts.copy()
        choices = tuple(
            Delivered(tuple(self._tokens.get(choice, ())), choice in self._finished)
            for choice in range(self._request.n)
        )
        resume = Resume(choices=choices, prompt_reported=self._prompt_reported, suspect=suspect)
        session = None if self._prompt_reported else self._request.kv_session  # it serves once
        return replace(self._request, resume=resume, kv_session=session)

    def record(self, delta: Delta) -> Delta | None:
        """Return what to pass on to the caller, if anything."""
        if delta is ACCEPTED:
            known, self.accepted = self.accepted, True
            return None if known else delta
        choice = delta.choice
        self._tokens.setdefault(choice, []).extend(delta.tokens)
        self._prompt_reported |= delta.prompt is not None
        if delta.finish_reason is not None:
            self._finished.add(choice)
        if earlier := self._earlier_drafts.get(choice):
            since = delta.spec_dec_counters or SpecDecCounters()
            totals = earlier.accepted + since.accepted, earlier.rejected + since.rejected
            delta = replace(delta, spec_dec_counters=SpecDecCounters(*totals))
        if delta.spec_dec_counters is not None:
            self._drafts[choice] = delta.spec_dec_counters
        return delta


class RowJournal:
    """The same for an encoder's request. Its rows come in order, so a count is enough."""

    def __init__(self, request: EncodeRequest) -> None:
        self.accepted = False
        self._request = request
        self._rows = request.resume or 0

    def next_try(self, *, suspect: bool) -> EncodeRequest:
        if not self.accepted and not suspect:
            return self._request
        return replace(self._request, resume=self._rows, suspect=suspect)

    def record(self, item: Delta | Encoded) -> Encoded | None:
        self.accepted = True
        if isinstance(item, Delta):  # ACCEPTED
            return None
        self._rows += item.count
        return item
