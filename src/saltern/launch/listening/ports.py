"""What turns a supervised engine into a server, for `saltern serve` and for `LLM(port=...)`."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace

from saltern.contracts.options import ProxyOptions, ServerOptions
from saltern.launch.listening.network import listen, reserve_grpc_port, tls_context, url_of
from saltern.launch.listening.registering import Registration
from saltern.launch.processes.supervisor import Plan


@dataclass(frozen=True, slots=True)
class Ports:
    plan: Plan  # which now has frontends
    options: ServerOptions  # with the gRPC port that was taken
    url: str
    register: Callable[[], None]  # with the router, if there is one, once it serves


@contextmanager
def open_ports(plan: Plan, options: ServerOptions, proxy: ProxyOptions) -> Iterator[Ports]:
    with listen(options) as listener, reserve_grpc_port(listener, options) as grpc_port:
        tls_context(options)  # so that a bad file is reported before the model loads
        options = replace(options, grpc_port=grpc_port)
        engine = plan.engine_options.under(options)
        host, port = listener.getsockname()[:2]
        shown: dict[str, object] = {"model": plan.model}
        for each in (options, plan.process_options, plan.model_options, engine, proxy):
            shown |= each.public()
        settings = {"server_options": asdict(options), "shown": shown | {"port": port}}
        plan = replace(plan, engine_options=engine, listener=listener, frontend_settings=settings)
        with closing(Registration(proxy, options, engine.role, host)) as router:
            yield Ports(plan, options, url_of(listener, options), router.start)
