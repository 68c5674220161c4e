"""What all the requests of one call share, and what the call holds until it ends."""

import time
from contextlib import ExitStack
from dataclasses import replace

from fastapi import Request

from saltern.contracts.adapters import Adapter
from saltern.contracts.errors import SessionInUse
from saltern.frontends.adapters import Adapters
from saltern.frontends.http.dialects.call import choose_model
from saltern.frontends.http.wire.access import caller_of
from saltern.frontends.http.wire.errors import HttpError
from saltern.frontends.http.wire.request_log import note
from saltern.frontends.http.wire.router import when_answered
from saltern.frontends.served import Job, ServedModel


def system_fingerprint(of_model: str, adapter: Adapter | None) -> str:
    """It tells two adapters of one name apart."""
    return of_model if adapter is None else f"{of_model}+{adapter.digest[:12]}"


class Ticket:
    """Take it once the body has been read. It refuses a sleeping engine, and a live session id.

    The call's requests are computed by the weights of `fingerprint`, or else end with `abort`.
    """

    def __init__(
        self,
        request: Request,
        model: ServedModel,
        session_id: int | None = None,
        *,
        chosen: str | None = None,
    ) -> None:
        """`chosen` is the body's `model`. The call keeps the adapter that has that name now."""
        self.created_s = time.monotonic()  # first, so that whoever finds the session can abort it
        self.tenant = caller_of(request).tenant
        self._session_id = session_id
        self._held = ExitStack()
        when_answered(request, self.release)
        name = None if choose_model(chosen, model) is None else chosen
        self._adapter = self._held.enter_context(Adapters(model).held(name))
        self.model_name = name or model.name
        if name is not None:
            note(request.scope, adapter=name)
        model.monitor.standing.check_awake()
        holds = model.monitor.holds
        self.fingerprint = self._held.enter_context(holds.weights())
        if session_id is not None:
            name = None if self.tenant is None else self.tenant.name
            try:
                self._held.enter_context(holds.session(session_id, name))
            except SessionInUse as error:
                raise HttpError(409, str(error), param=error.param) from None

    @property
    def system_fingerprint(self) -> str:
        return system_fingerprint(self.fingerprint, self._adapter)

    def applied_to(self, job: Job) -> Job:
        request = replace(
            job.request,
            adapter=self._adapter,
            tenant=self.tenant,
            session_id=self._session_id,
            fingerprint=self.fingerprint,
            created_s=self.created_s,
        )
        return replace(job, request=request)

    def release(self) -> None:
        """Call it before the reply's last byte, after which its reader may use the id again."""
        self._held.close()
