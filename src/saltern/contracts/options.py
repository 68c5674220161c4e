"""The start-up options. A field here is at once a flag, a variable, a key of the config file,
a keyword of `LLM`, and its entry in `--help` and the manual.
"""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from saltern.contracts.errors import InvalidOption
from saltern.contracts.limits import MAX_VIDEO_FRAMES
from saltern.contracts.option_kinds import (
    Addresses,
    Count,
    Domains,
    Endpoint,
    Location,
    Modules,
    Number,
    OneOf,
    Origins,
    Seconds,
    Secret,
    Size,
    Switch,
    Text,
    Url,
)
from saltern.contracts.option_sets import Options, option
from saltern.contracts.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    host: str = option("127.0.0.1", Text("HOST"), "Network", "the address to listen on")
    port: int = option(
        8000, Count(0, 65535), "Network", "the port to listen on; 0 takes any free one"
    )
    grpc_port: int | None = option(
        None, Count(0, 65535), "Network", "also serve OpenEngine gRPC on this port (default: off)"
    )
    ssl_certfile: str | None = option(
        None,
        Location(),
        "Network",
        "serve HTTPS with this PEM certificate chain (default: plain HTTP)",
    )
    ssl_keyfile: str | None = option(
        None,
        Location(),
        "Network",
        "its private key, not encrypted (default: the one in the certificate's file)",
    )
    allowed_origins: tuple[str, ...] | None = option(
        None, Origins(), "Network", "web origins that may call the API, or * (default: none)"
    )
    api_key: str | None = option(
        None, Secret(), "Access", "the key that clients must send (default: none is needed)"
    )
    admin_key: str | None = option(
        None, Secret(), "Access", "the key for operator routes, such as /server_info"
    )
    tenants: str | None = option(
        None,
        Location(),
        "Access",
        "a TOML file of tenants, their keys and limits; SIGHUP reloads it",
    )
    allow_terminate: bool = option(
        False, Switch(), "Access", "let an operator stop the server with /terminate"
    )
    client_timeout: float = option(
        30.0, Seconds(), "Deadlines", "how long a client may stall, in sending or in reading"
    )
    shutdown_timeout: float = option(
        20.0, Seconds(0), "Deadlines", "how long open requests may run on after SIGTERM or Ctrl-C"
    )
    log_format: str = option("text", OneOf(("text", "json")), "Logs", "json gives an object a line")
    log_level: str = option(
        "info", OneOf(("debug", "info", "warning", "error")), "Logs", "the least that is logged"
    )


@dataclass(frozen=True, kw_only=True)
class ProcessOptions(Options):
    frontends: int = option(
        1, Count(1, 64), "Network", "HTTP processes, up to 64, which share the port and the engine"
    )
    hang_timeout: float = option(
        5.0, Seconds(), "Deadlines", "how long the engine may be stuck before it is restarted"
    )


@dataclass(frozen=True, kw_only=True)
class ProxyOptions(Options):
    proxy_url: str | None = option(
        None, Url(), "Fleet", "register with the `saltern route` at this URL; needs --grpc-port"
    )
    proxy_key: str | None = option(
        None, Secret(), "Fleet", "that router's admin key (default: --admin-key)"
    )
    proxy_advertise: str | None = option(
        None,
        Text("HOST:PORT"),
        "Fleet",
        "HOST:PORT at which it reaches --grpc-port (default: as it is bound)",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("proxy_key", "proxy_advertise"):
            if self.proxy_url is None and vars(self)[name] is not None:
                raise InvalidOption(f"{name} (--{name.replace('_', '-')}) needs --proxy-url.")


@dataclass(frozen=True, kw_only=True)
class RouteOptions(Options):
    engine: tuple[str, ...] | None = option(
        None, Addresses(), "Engines", "the --grpc-port of engines; grpcs://HOST:PORT for TLS"
    )
    prefill: tuple[str, ...] | None = option(
        None, Addresses(), "Engines", "the --grpc-port of prefill engines, which compute prompts"
    )
    engine_key: str | None = option(
        None, Secret(), "Engines", "the engines' admin key (default: --admin-key)"
    )
    engine_ca_file: str | None = option(
        None,
        Location(),
        "Engines",
        "PEM certificates that vouch for grpcs:// engines (default: public ones)",
    )
    policy: str = option(
        "cache-aware", OneOf(("cache-aware", "round-robin")), "Engines", "how an engine is chosen"
    )
    failover_timeout: float = option(
        30.0, Seconds(0), "Deadlines", "how long an open request waits when no engine is left"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if both := sorted({*(self.engine or ())} & {*(self.prefill or ())}):
            raise InvalidOption(f"{both[0]} cannot be both an --engine and a --prefill engine.")


@dataclass(frozen=True, kw_only=True)
class DynamoOptions(Options):
    discovery_backend: str | None = option(
        None,
        OneOf(("etcd", "kubernetes", "file")),
        "Dynamo",
        "where workers and frontends find each other (default: DYN_DISCOVERY_BACKEND, else etcd)",
    )
    event_plane: str | None = option(
        None,
        OneOf(("zmq", "nats")),
        "Dynamo",
        "what carries KV events and load (default: DYN_EVENT_PLANE, else zmq)",
    )
    namespace: str | None = option(
        None, Text("NAME"), "Dynamo", "the deployment to join (default: DYN_NAMESPACE, else dynamo)"
    )
    component: str | None = option(
        None,
        Text("NAME"),
        "Dynamo",
        "this worker's pool (default: backend, or prefill in that role)",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("namespace", "component"):
            if (value := vars(self)[name]) and not re.fullmatch(r"[\w-]+", value, re.ASCII):
                message = f"{name} (--{name}) may hold only letters, digits, _ and -, got {value!r}"
                raise InvalidOption(message)


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Options):
    url: str | None = option(
        None, Url(), "Server", "chat with the server at this URL (default: run MODEL here)"
    )
    api_key: str | None = option(None, Secret(), "Server", "that server's key")
    system: str | None = option(None, Text(), "Answers", "the system prompt (default: none)")
    temperature: float | None = option(
        None, Number(0), "Answers", "0 always takes the likeliest token (default: the model's own)"
    )
    top_p: float | None = option(
        None, Number(0, 1), "Answers", "the share of probability kept (default: the model's own)"
    )
    max_tokens: int | None = option(
        None, Count(), "Answers", "the longest answer (default: the rest of the context)"
    )
    seed: int | None = option(
        None, Count(0, 2**63 - 1), "Answers", "makes answers repeat (default: a random one)"
    )


@dataclass(frozen=True, kw_only=True)
class BatchOptions(Options):
    fail_on_error: bool = option(
        False, Switch(), "Batch", "exit with status 3 if the finished output has an error line"
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    served_model_name: str | None = option(
        None, Text("NAME"), "Model", "the model's name in the API (default: MODEL)"
    )
    revision: str | None = option(
        None, Text("REVISION"), "Model", "the branch, tag or commit of a hub model (default: main)"
    )
    chat_template: str | None = option(
        None,
        Location("TEMPLATE", or_text=True),
        "Model",
        "a Jinja file, or its text (default: the model's own)",
    )
    tool_call_parser: str | None = option(
        None,
        OneOf(tuple(TOOL_CALL_PARSERS)),
        "Model",
        "the format of the model's tool calls (default: found from the template)",
    )
    reasoning_parser: str | None = option(
        None,
        OneOf(tuple(REASONING_PARSERS)),
        "Model",
        "the format of the model's reasoning (default: found from the template)",
    )
    generation_config: str = option(
        "auto",
        OneOf(("auto", "none")),
        "Model",
        "auto takes sampling defaults from the model's generation_config.json",
    )
    image_detail: str = option(
        "auto",
        OneOf(("auto", "low", "high")),
        "Model",
        "unless a request says: low makes an image one tile, high splits it, auto asks the model",
    )
    video_frames: int | None = option(
        None,
        Count(most=MAX_VIDEO_FRAMES),
        "Model",
        "the most frames taken from a video, unless a request says (default: the model's, or 64)",
    )
    allowed_media_domains: tuple[str, ...] | None = option(
        None, Domains(), "Access", "hosts that media URLs may name (default: inline media only)"
    )


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    device: str = option(
        "auto",
        OneOf(("auto", "cpu", "cuda")),
        "Compute",
        "auto takes an NVIDIA GPU if there is one and the torch extra is installed",
    )
    backend: str = option(
        "auto",
        OneOf(("auto", "native", "torch")),
        "Compute",
        "auto is native on the CPU and torch on a GPU",
    )
    quantization: str = option(
        "none",
        OneOf(("none", "int8", "int4")),
        "Compute",
        "round the weights to fewer bits, for speed; made at the first start and cached",
    )
    arithmetic: str = option(
        "auto",
        OneOf(("auto", "portable")),
        "Compute",
        "portable gives the same bits on every CPU tier",
    )
    speculative: str = option(
        "ngram",
        OneOf(("ngram", "none")),
        "Compute",
        "ngram guesses ahead when text repeats, without changing any answer",
    )
    threads: int | None = option(
        None,
        Count(1, 1024),
        "Compute",
        "compute threads (default: one per physical core, within the affinity mask and CPU quota)",
    )
    lora_modules: tuple[tuple[str, str], ...] | None = option(
        None, Modules(), "Model", "folders of PEFT adapters, each served as the model NAME"
    )
    lora_memory: int | None = option(
        None, Size(), "Capacity", "the most that adapters take (default: half the memory left)"
    )
    max_model_len: int | None = option(
        None, Count(), "Capacity", "the longest context, in tokens (default: the model's own)"
    )
    max_num_seqs: int = option(64, Count(), "Capacity", "the most sequences that run at once")
    max_num_batched_tokens: int = option(
        256, Count(), "Capacity", "the most tokens computed in one step"
    )
    max_queued_requests: int = option(
        1024, Count(), "Capacity", "the most requests that wait; more are refused with 429"
    )
    kv_cache_size: int | None = option(
        None, Size(), "Capacity", "KV cache size, such as 512MiB (default: fitted to memory)"
    )
    block_size: int = option(
        16,
        Count(16, 1024, step=16),
        "Capacity",
        "tokens per KV block: a multiple of 16, up to 1,024",
    )
    enable_prefix_caching: bool = option(
        True, Switch(), "Capacity", "reuse the KV blocks of a prefix seen before"
    )
    kv_events_endpoint: str | None = option(
        None, Endpoint(), "Cache", "publish KV events over ZeroMQ at tcp://HOST:PORT (default: off)"
    )
    kv_events_replay_endpoint: str | None = option(
        None,
        Endpoint(),
        "Cache",
        "where subscribers ask for missed events (default: the next port)",
    )
    kv_disk: str | None = option(
        None,
        Location("FOLDER"),
        "Cache",
        "a folder that keeps cached blocks across restarts (default: none)",
    )
    kv_disk_size: int | None = option(
        None, Size(), "Cache", "the most that --kv-disk may hold (default: 16GiB)"
    )
    role: str = option(
        "aggregated",
        OneOf(("aggregated", "prefill", "decode")),
        "Fleet",
        "a prefill engine only computes prompts, and a decode engine can pull their KV blocks",
    )
    fleet_key: str | None = option(
        None,
        Secret(),
        "Fleet",
        "shared by prefill and decode engines (default: --admin-key, else this machine's own)",
    )
    kv_transfer_endpoint: str | None = option(
        None,
        Endpoint(),
        "Fleet",
        "tcp://HOST:PORT on which a prefill engine serves blocks (default: --host, a free port)",
    )
    kv_transfer_advertise: str | None = option(
        None, Endpoint(), "Fleet", "where decode engines reach it (default: as it is bound)"
    )
    kv_session_timeout: float = option(
        60.0, Seconds(), "Fleet", "how long a prefill engine holds blocks that nobody pulls"
    )
    kv_transfer_timeout: float = option(
        10.0, Seconds(), "Fleet", "how long the other end of a transfer may stall"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_backend()
        self._check_events()
        self._settle_disk()
        self._check_role()

    def under(self, server: ServerOptions) -> Self:
        """These options, with the defaults that follow from those of the engine's server."""
        if self.role == "aggregated":
            return self
        endpoint = self.kv_transfer_endpoint
        if self.role == "prefill" and endpoint is None:
            endpoint = Endpoint.join(server.host, 0)
        key = self.fleet_key or server.admin_key
        return dataclasses.replace(self, fleet_key=key, kv_transfer_endpoint=endpoint)

    def native_only(self) -> str | None:
        """A flag in force that only the native backend can honour."""
        if self.quantization != "none":
            return f"--quantization {self.quantization}"
        if self.lora_modules or self.lora_memory:
            return "--lora-modules" if self.lora_modules else "--lora-memory"
        return None if self.arithmetic == "auto" else f"--arithmetic {self.arithmetic}"

    def _check_backend(self) -> None:
        if self.backend == "native" and self.device == "cuda":
            raise InvalidOption("--device cuda needs --backend torch: native runs on the CPU only.")
        if (flag := self.native_only()) and (self.backend == "torch" or self.device == "cuda"):
            other = "--backend torch" if self.backend == "torch" else "--device cuda"
            raise InvalidOption(
                f"{flag} needs the native backend, so it cannot go with {other}. Leave one out."
            )

    def _check_role(self) -> None:
        for name in ("kv_transfer_endpoint", "kv_transfer_advertise"):
            if self.role != "prefill" and vars(self)[name] is not None:
                raise InvalidOption(f"{name} (--{name.replace('_', '-')}) needs --role prefill.")
        if self.role == "aggregated" and self.fleet_key is not None:
            raise InvalidOption("fleet_key (--fleet-key) needs --role prefill or --role decode.")

    def _settle_disk(self) -> None:
        if self.kv_disk is None:
            if self.kv_disk_size is not None:
                raise InvalidOption("kv_disk_size (--kv-disk-size) needs a folder: set --kv-disk.")
        elif not self.enable_prefix_caching:
            raise InvalidOption("kv_disk (--kv-disk) needs prefix caching, which is turned off.")
        else:  # a restarted engine must find it, wherever its caller has gone since
            try:
                object.__setattr__(self, "kv_disk", str(Path(self.kv_disk).expanduser().absolute()))
            except RuntimeError as error:  # there is no such user
                raise InvalidOption(f"kv_disk (--kv-disk) {self.kv_disk}: {error}") from None

    def _check_events(self) -> None:
        if self.kv_events_replay_endpoint is not None and self.kv_events_endpoint is None:
            raise InvalidOption(
                "kv_events_replay_endpoint (--kv-events-replay-endpoint) "
                "needs --kv-events-endpoint."
            )
        if self.kv_events_endpoint is not None and not self.enable_prefix_caching:
            raise InvalidOption(
                "kv_events_endpoint (--kv-events-endpoint) would have nothing to publish "
                "with --no-enable-prefix-caching."
            )
