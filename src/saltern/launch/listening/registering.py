"""`--proxy-url`: keeps this engine in a router's table for as long as it serves."""

import ipaddress
import logging
import threading
from typing import cast

from saltern.contracts.errors import EngineError, InvalidOption
from saltern.contracts.handoff import Role
from saltern.contracts.operating.nodes import INSTANCE_HEADER, ROLE_NUMBERS
from saltern.contracts.options import ProxyOptions, ServerOptions
from saltern.transport import operator_http
from saltern.transport.remote.target import Target

logger = logging.getLogger(__name__)

_LOOK_S = 1.0
_ADD_S = 30.0  # the router calls back before it answers, and may load a tokenizer
_ANSWER_S = 2.0


class Registration:
    """It registers once with each run of the router, so an operator's removal lasts."""

    def __init__(
        self, options: ProxyOptions, server: ServerOptions, role: str, bound_host: str
    ) -> None:
        """Without a `proxy_url` it does nothing. Raises InvalidOption."""
        if options.proxy_url is not None and server.grpc_port is None:
            raise InvalidOption("--proxy-url needs --grpc-port, by which a router calls engines.")
        if options.proxy_advertise is not None:
            try:
                Target.parse(options.proxy_advertise, key=None, ca_file=None)
            except InvalidOption as error:
                raise InvalidOption(f"--proxy-advertise: {error}") from None
        self._options, self._server, self._bound_host = options, server, bound_host
        self._role = ROLE_NUMBERS[cast(Role, role)]
        self._key = options.proxy_key or server.admin_key
        self._router: str | None = None  # the run that has been told
        self._address: str | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="saltern-proxy", daemon=True)

    def start(self) -> None:
        """Call this once the engine serves."""
        if self._options.proxy_url is not None:
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(_ANSWER_S)
        if self._address is not None:
            try:
                self._call("remove", {"url": self._address})
            except EngineError as error:
                logger.info("The router has not been told that this engine leaves. %s", error)

    def _keep(self) -> None:
        told = None
        while not self._closing.is_set():
            try:
                self._register()
                told = None
            except EngineError as error:
                if told != (told := str(error)):
                    logger.warning("Cannot register with the router, and will try again. %s", told)
            self._closing.wait(_LOOK_S)

    def _register(self) -> None:
        status = self._call("status")
        router = status.headers.get(INSTANCE_HEADER)
        if router is None:
            raise EngineError(f"{self._options.proxy_url} is not a `saltern route`.")
        if router != self._router and not self._closing.is_set():
            self._address = self._options.proxy_advertise or self._own_address(status.own_host)
            node = {"url": self._address, "status": {"role": self._role}}
            self._router = self._call("add", node, _ADD_S).headers.get(INSTANCE_HEADER)
            logger.info("Registered with %s as %s.", self._options.proxy_url, self._address)

    def _own_address(self, outgoing_host: str) -> str:
        everywhere = ipaddress.ip_address(self._bound_host).is_unspecified
        host = outgoing_host if everywhere else self._server.host  # a certificate may name that
        scheme = "grpcs://" if self._server.ssl_certfile else ""
        return f"{scheme}{f'[{host}]' if ':' in host else host}:{self._server.grpc_port}"

    def _call(
        self, route: str, body: object = None, timeout_s: float = _ANSWER_S
    ) -> operator_http.Reply:
        url = f"{self._options.proxy_url}/nodes/{route}"
        return operator_http.call(url, body, key=self._key, timeout_s=timeout_s)
