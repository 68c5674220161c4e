"""What an engine says of itself, under OpenEngine's field names. It needs no extra."""

import importlib.metadata
import socket
from typing import Any

from saltern.contracts.client import EngineInfo
from saltern.contracts.handoff import TRANSFER_BACKEND, TRANSFER_VERSION
from saltern.contracts.limits import MAX_CHOICES, MAX_TOP_LOGPROBS
from saltern.contracts.option_kinds import Endpoint
from saltern.frontends.served import ServedModel

Facts = dict[str, Any]

_GUIDES = ("JSON_SCHEMA", "REGEX", "EBNF_GRAMMAR", "CHOICE", "JSON_OBJECT")


def server_facts(model: ServedModel) -> Facts:
    """A ServerInfo, but for what only a running server knows."""
    info = model.info
    return {
        "engine_name": "saltern",
        "engine_version": importlib.metadata.version("saltern"),
        "engine_role": f"ENGINE_ROLE_{info.role.upper()}",
        "supported_models": [model.name],
        "parallelism": {
            "tensor_parallel_size": 1,
            "pipeline_parallel_size": 1,
            "data_parallel_size": 1,
            "data_parallel_rank": 0,
            "data_parallel_start_rank": 0,
            "decode_context_parallel_size": 1,
        },
        "kv_connector": _connector(info),
        "capacity": {
            "kv_block_size": info.block_size,
            "total_kv_blocks": model.monitor.statistics().load.total_kv_blocks,
            "max_running_requests": info.max_num_seqs,
            "max_batched_tokens": info.max_num_batched_tokens,
            "max_loras": info.max_adapters,
        },
    }


def model_facts(model: ServedModel, model_id: str) -> Facts:
    """A ModelInfo. `model_id` is a hub id or a path, which leads a client to the tokenizer."""
    template = model.chat_template
    return {
        "model_id": model_id,
        "served_model_name": model.name,
        "max_context_length": model.info.max_model_len,
        "max_output_tokens": model.info.max_model_len,  # after a prompt of one token
        "supports_text_input": True,
        "supports_token_ids_input": True,
        "generation": {
            "prompt_logprobs": _logprobs(),
            "output_logprobs": _logprobs(),
            "guided_decoding": {
                "supported": True,
                "modes": [f"GUIDED_DECODING_MODE_{name}" for name in _GUIDES],
            },
            "max_num_sequences": MAX_CHOICES,
            "supports_priority": True,
            "supports_stop_in_output": True,
            "supports_cache_salt": True,
            "supports_prefix_cache_bypass": True,
        },
        "supports_lora": model.info.max_adapters > 0,
        "supports_multimodal": model.info.media is not None,
        "extra": {"modalities": model.modalities},
        "tool_call_parser": template.tool_call_parser if template else "",
        "reasoning_parser": template.reasoning_parser if template else "",
    }


def event_sources(info: EngineInfo, grpc_endpoint: str | None = None) -> list[Facts]:
    """A KvEventSource for each way to follow the cache, the best first."""
    sources = []
    if grpc_endpoint is not None:
        sources.append(_source("grpc", "protobuf", _address(grpc_endpoint, "grpc")))
    if info.kv_events_endpoint is not None:
        sources.append(_source("zmq", "msgpack", _address(info.kv_events_endpoint, "tcp")))
        if info.kv_events_replay_endpoint is not None:
            sources[-1]["replay_endpoint"] = Endpoint.join(*_dial(info.kv_events_replay_endpoint))
    return sources


def _source(transport: str, encoding: str, address: Facts) -> Facts:
    return {
        "transport": transport,
        "endpoint_addr": address,
        "topic": "",
        "data_parallel_rank": 0,
        "encoding": encoding,
        "schema_version": 1,
    }


def _logprobs() -> Facts:
    return {
        "supported": True,
        "candidate_selection_modes": ["CANDIDATE_TOKEN_SELECTION_MODE_TOP_N"],
        "max_top_n": MAX_TOP_LOGPROBS,
    }


def _connector(info: EngineInfo) -> Facts:
    if info.role == "aggregated":
        return {"enabled": False}
    endpoint = info.kv_transfer_advertise or info.kv_transfer_endpoint
    return {
        "enabled": True,
        "transfer_backend": TRANSFER_BACKEND,
        "local_endpoints": [_address(endpoint, "tcp")] if endpoint else [],
        "supported_protocols": ["tcp"],
        "supports_remote_prefill": True,
        "supports_decode_pull": True,
        "supports_abort_cleanup": True,
        "schema_version": TRANSFER_VERSION,
    }


def _address(endpoint: str, protocol: str) -> Facts:
    host, port = _dial(endpoint)
    return {"host": host, "port": port, "protocol": protocol}


def _dial(endpoint: str) -> tuple[str, int]:
    """A client cannot dial a wildcard."""
    host, port = Endpoint.split(endpoint)
    return socket.gethostname() if host in ("*", "0.0.0.0", "::") else host, port
