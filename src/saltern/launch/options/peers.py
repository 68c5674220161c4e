"""Other servers' flags, and what becomes of each here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from saltern.launch.options.given import name_of

PEERS = ("vLLM", "TensorRT-LLM", "LMDeploy", "llama.cpp")


@dataclass(frozen=True, slots=True, kw_only=True)
class Flags:
    """Each server's spellings of one thing, with spaces between."""

    vllm: str = ""
    trtllm: str = ""
    lmdeploy: str = ""
    llama: str = ""

    def by_peer(self) -> Iterator[tuple[str, list[str]]]:
        spellings = (self.vllm, self.trtllm, self.lmdeploy, self.llama)
        return ((peer, each.split()) for peer, each in zip(PEERS, spellings, strict=True) if each)


@dataclass(frozen=True, slots=True)
class Same(Flags):
    """It sets an option of ours."""

    ours: str


@dataclass(frozen=True, slots=True)
class Other(Flags):
    """It is refused with `answer`, unless its value asks for what saltern does anyway."""

    answer: str
    accepted: tuple[str, ...] = ()
    switch: bool = False  # it takes no value, and stands for true; with --no- before it, for false


SAME = (
    Same("model", llama="-m"),
    Same("config", trtllm="--extra_llm_api_options"),
    Same("host", lmdeploy="--server-name"),
    Same("port", lmdeploy="--server-port"),
    Same("ssl_certfile", llama="--ssl-cert-file"),
    Same("ssl_keyfile", llama="--ssl-key-file"),
    Same("allowed_origins", lmdeploy="--allow-origins", llama="--cors-origins"),
    Same("frontends", vllm="--api-server-count -asc", trtllm="--num_serve_frontends"),
    Same("api_key", lmdeploy="--api-keys"),
    Same("allow_terminate", lmdeploy="--allow-terminate-by-client"),
    Same("client_timeout", llama="--timeout -to"),
    Same("served_model_name", lmdeploy="--model-name", llama="--alias -a"),
    Same("revision", trtllm="--hf_revision"),
    Same("chat_template", llama="--chat-template-file"),
    Same("tool_call_parser", trtllm="--tool_parser"),
    Same("lora_modules", lmdeploy="--adapters"),
    Same("quantization", vllm="-q"),
    Same("threads", llama="-t"),
    Same("max_model_len", trtllm="--max_seq_len", lmdeploy="--session-len", llama="--ctx-size -c"),
    Same(
        "max_num_seqs",
        trtllm="--max_batch_size",
        lmdeploy="--max-batch-size",
        llama="--parallel -np",
    ),
    Same(
        "max_num_batched_tokens",
        trtllm="--max_num_tokens",
        lmdeploy="--max-prefill-token-num",
        llama="-ub",  # its long form, --ubatch-size, means something else in vLLM
    ),
    Same("kv_cache_size", vllm="--kv-cache-memory-bytes"),
    Same("block_size", lmdeploy="--cache-block-seq-len"),
    Same("enable_prefix_caching", llama="--cache-prompt"),
    Same("role", trtllm="--server_role"),
    Same("temperature", llama="--temp"),
    Same("max_tokens", llama="--n-predict --predict -n"),
    Same("seed", llama="-s"),
    Same("input", vllm="-i"),
    Same("output", vllm="-o"),
)

_ONE_DEVICE = (
    "An engine runs on one device. For more throughput, run several behind `saltern route`."
)

OTHER = (
    Other(
        _ONE_DEVICE,
        ("1",),
        vllm="--tensor-parallel-size -tp --pipeline-parallel-size -pp --data-parallel-size -dp "
        "--nnodes",
        trtllm="--tensor_parallel_size --tp_size --pipeline_parallel_size --pp_size "
        "--context_parallel_size --cp_size --moe_expert_parallel_size --ep_size --gpus_per_node",
        lmdeploy="--tp --dp --ep --nnodes",
    ),
    Other(
        _ONE_DEVICE,
        ("false",),
        switch=True,
        vllm="--enable-expert-parallel -ep",
        trtllm="--enable_attention_dp",
    ),
    Other(
        "An engine runs on one device. Choose a GPU with CUDA_VISIBLE_DEVICES.",
        vllm="--distributed-executor-backend --device-ids",
        llama="--split-mode -sm --tensor-split -ts --main-gpu -mg",
    ),
    Other(
        "The whole model runs on one device. Use --device cuda or --device cpu.",
        ("auto",),
        llama="--n-gpu-layers --gpu-layers -ngl",
    ),
    Other(
        "Weights stay on one device. To make them smaller on a CPU, use --quantization.",
        ("0",),
        vllm="--cpu-offload-gb",
    ),
    Other(
        "The KV cache is sized in bytes, and fitted to memory by default. "
        "Use --kv-cache-size, such as 4GiB.",
        vllm="--gpu-memory-utilization --device-memory-utilization --num-gpu-blocks-override",
        trtllm="--free_gpu_memory_fraction --kv_cache_free_gpu_memory_fraction",
        lmdeploy="--cache-max-entry-count",
        llama="--cache-ram -cram",
    ),
    Other(
        "Use --kv-cache-size, --block-size and --no-enable-prefix-caching.",
        trtllm="kv_cache_config",
    ),
    Other(
        "Cached blocks can be kept on disk, with --kv-disk and --kv-disk-size.",
        ("0",),
        vllm="--kv-offloading-size --swap-space",
        llama="--slot-save-path",
    ),
    Other(
        "Number types follow from the checkpoint and the backend. "
        "For fewer bits, use --quantization int8 or int4.",
        ("auto",),
        vllm="--dtype",
        lmdeploy="--dtype",
    ),
    Other(
        "The KV cache has the backend's type, and is not quantized.",
        ("auto", "0"),
        vllm="--kv-cache-dtype",
        trtllm="--kv_cache_dtype",
        lmdeploy="--quant-policy",
        llama="--cache-type-k -ctk --cache-type-v -ctv",
    ),
    Other(
        "Code from a model's folder is never run, and no supported model needs it. Leave it out.",
        ("false",),
        switch=True,
        vllm="--trust-remote-code",
        trtllm="--trust_remote_code",
    ),
    Other(
        "The format is found from the files: safetensors or GGUF. "
        "--quantization rounds an ordinary checkpoint.",
        ("auto", "hf"),
        vllm="--load-format --config-format",
        lmdeploy="--model-format",
    ),
    Other(
        "The tokenizer is the one in the model's own files.",
        ("auto",),
        vllm="--tokenizer --tokenizer-mode --tokenizer-revision",
        trtllm="--tokenizer",
    ),
    Other(
        "The task is found from the model's files. Leave it out.",
        ("auto",),
        vllm="--runner --convert",
        llama="--pooling",
    ),
    Other(
        "An encoder is found from its files, and serves these routes. Leave it out.",
        switch=True,
        llama="--embedding --embeddings --rerank --reranking",
    ),
    Other(
        "Such settings are read from the model's config.json. Change them in a copy of its folder.",
        vllm="--hf-overrides",
        lmdeploy="--hf-overrides --rope-scaling-factor",
        llama="--override-kv --rope-scaling --rope-scale --rope-freq-base",
    ),
    Other(
        "Give the file as MODEL, in the form OWNER/NAME/FILE.gguf.",
        llama="--hf-repo -hf --hf-file -hff",
    ),
    Other("Set HF_HUB_CACHE.", vllm="--download-dir", lmdeploy="--download-dir"),
    Other("Set HF_TOKEN.", vllm="--hf-token", llama="--hf-token -hft"),
    Other(
        "Each request sets its own sampling, and the defaults come from the model's "
        "generation_config.json. Only `saltern chat` has such options: in a file, put them under "
        "chat.",
        vllm="--seed --override-generation-config",
        llama="--seed -s --temperature --temp --top-p --n-predict --predict -n",
    ),
    Other(
        "Each request sets this, and the default comes from the model's generation_config.json.",
        llama="--top-k --min-p --repeat-penalty",
    ),
    Other("There is no beam search. A request may set best_of.", ("1",), trtllm="--max_beam_width"),
    Other("A request may ask for up to 20 logprobs.", ("20",), vllm="--max-logprobs"),
    Other(
        "There are no draft models. --speculative ngram is the default.",
        vllm="--speculative-config",
    ),
    Other(
        "The tokens of one step are bounded by --max-num-batched-tokens.",
        llama="--batch-size -b --ubatch-size",
    ),
    Other(
        "--max-num-seqs bounds what runs at once, and --max-queued-requests what waits.",
        vllm="--max-num-queued-reqs",
        lmdeploy="--max-concurrent-requests",
    ),
    Other(
        "A request's priority always counts, and equal ones start in order.",
        ("priority",),
        vllm="--scheduling-policy",
    ),
    Other(
        "A CPU has no CUDA graphs. On a GPU, SALTERN_CUDA_EAGER=1 turns them off.",
        ("false",),
        switch=True,
        vllm="--enforce-eager",
        lmdeploy="--eager-mode",
    ),
    Other(
        "Kernels are chosen for the machine. Leave it out.",
        ("auto",),
        vllm="--compilation-config --attention-backend",
        llama="--flash-attn -fa",
    ),
    Other(
        "Adapters are bounded by memory. Use --lora-memory.",
        vllm="--max-loras --max-lora-rank --max-cpu-loras",
    ),
    Other("Use --lora-modules NAME=PATH, with a PEFT adapter's folder.", llama="--lora"),
    Other(
        "Use --image-detail and --video-frames. A request may send mm_processor_kwargs and "
        "media_io_kwargs.",
        vllm="--limit-mm-per-prompt --mm-processor-kwargs --media-io-kwargs",
        trtllm="--media_io_kwargs",
    ),
    Other(
        "The server reads no local media. Send it inline, or see --allowed-media-domains.",
        vllm="--allowed-local-media-path",
        llama="--media-path",
    ),
    Other(
        "A request may send chat_template_kwargs.",
        vllm="--default-chat-template-kwargs",
        llama="--chat-template-kwargs",
    ),
    Other("Use --reasoning-parser.", ("auto",), llama="--reasoning-format"),
    Other("Use --kv-events-endpoint tcp://HOST:PORT.", vllm="--kv-events-config"),
    Other(
        "Use --role prefill or --role decode, behind `saltern route`.",
        vllm="--kv-transfer-config",
        lmdeploy="--migration-backend",
    ),
    Other("Use --policy, on `saltern route`.", lmdeploy="--routing-strategy"),
    Other("Use --grpc-port, which serves OpenEngine beside HTTP.", switch=True, trtllm="--grpc"),
    Other("Use --ssl-certfile and --ssl-keyfile.", ("false",), switch=True, lmdeploy="--ssl"),
    Other("Put one key in SALTERN_API_KEY, or several in --tenants.", llama="--api-key-file"),
    Other(
        "Only the origins can be chosen, with --allowed-origins.",
        vllm="--allowed-methods --allowed-headers",
        lmdeploy="--allow-methods --allow-headers",
    ),
    Other(
        "Mount saltern.frontends.http.create_app in an app of your own.",
        vllm="--middleware --root-path --uds",
        trtllm="--middleware",
        llama="--api-prefix",
    ),
    Other(
        "Prompts are never logged. Use --log-level and --log-format.",
        vllm="--uvicorn-log-level --max-log-len",
        lmdeploy="--max-log-len",
    ),
    Other(
        "Prompts are never logged. Use --log-level and --log-format.",
        ("false",),
        switch=True,
        vllm="--enable-log-requests --disable-log-stats --disable-uvicorn-access-log",
        llama="--verbose -v --log-disable",
    ),
    Other(
        "There are no traces. /metrics serves Prometheus metrics.",
        vllm="--otlp-traces-endpoint",
        trtllm="--otlp_traces_endpoint",
    ),
    Other("No usage data is ever sent.", ("false",), switch=True, trtllm="--telemetry"),
    Other(
        "This is always on.",
        ("true",),
        switch=True,
        vllm="--enable-chunked-prefill --enable-auto-tool-choice --enable-lora --enable-sleep-mode "
        "--enable-prompt-tokens-details --enable-server-load-tracking",
        trtllm="--enable_chunked_prefill --enable_sleep_mode",
        lmdeploy="--enable-metrics",
        llama="--jinja --metrics --cont-batching -cb",
    ),
)

_DEFAULT = None  # the value of an option that is left to the model or the machine
_OFF = {"off": _DEFAULT, "none": _DEFAULT}

SYNONYMS: Mapping[str, Mapping[str, str | None]] = MappingProxyType(
    {
        "backend": {"pytorch": "torch"},
        "generation_config": {"vllm": "none"},
        "log_level": {"warn": "warning"},
        "role": {"hybrid": "aggregated", "context": "prefill", "generation": "decode"},
        "max_model_len": {"auto": _DEFAULT, "-1": _DEFAULT, "0": _DEFAULT},
        "threads": {"auto": _DEFAULT, "-1": _DEFAULT},
        "tool_call_parser": {"auto": _DEFAULT},
        "reasoning_parser": {"auto": _DEFAULT},
        "grpc_port": _OFF,
        "allowed_origins": _OFF,
        "allowed_media_domains": _OFF,
        "kv_events_endpoint": _OFF,
        "kv_disk": _OFF,
    }
)
"""Other words for a value, in lower case, by option."""


def _names(flags: Flags) -> list[str]:
    return [name_of(each) for _, spellings in flags.by_peer() for each in spellings]


ALIASES: Mapping[str, str] = MappingProxyType(
    {name: each.ours for each in SAME for name in _names(each)}
)
ANSWERS: Mapping[str, Other] = MappingProxyType(
    {name: each for each in OTHER for name in _names(each)}
)
