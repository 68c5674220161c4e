"""gpt-oss: attention sinks, a window in every other layer, and biased experts, often in MXFP4."""

from collections.abc import Iterator
from dataclasses import replace

from saltern.backends.ops import Clamped, Expert, Matrix
from saltern.formats.tensor import Tensor
from saltern.models.architecture import Architecture, read_architecture, read_mixture, read_windows
from saltern.models.config import Config
from saltern.models.weights import Weights

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "sliding_window": 128,
    "attention_bias": True,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def read_gpt_oss(config: Config) -> Architecture:
    config = config.with_defaults(_DEFAULTS)
    if not config.has("rope_parameters"):
        config = config.with_values({"rope_parameters": _YARN})
    base = read_architecture(config)
    return replace(
        base,
        windows=read_windows(config, [index % 2 == 0 for index in range(base.layers)]),
        gating=Clamped(config.number("swiglu_alpha"), config.number("swiglu_limit")),
        mixture=read_mixture(config, default_experts=128, inner=base.inner),
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        sinks=True,
    )


class GptOssWeights(Weights):
    def router(self, block: str, experts: int) -> Matrix:
        return self.matrix({f"{block}.router": experts}, self.arch.hidden, bias=True)

    def experts(self, block: str, count: int, inner: int) -> Iterator[Expert]:
        """The outputs of a gate and of its `up` alternate."""
        fused = self._stack(f"{block}.gate_up_proj", count, 2 * inner, self.arch.hidden)
        downs = self._stack(f"{block}.down_proj", count, self.arch.hidden, inner)
        for (weight, bias), (down, down_bias) in zip(fused, downs, strict=True):
            gate, up = (
                Matrix((weight.rows(first, 2 * inner, 2),), (bias.rows(first, 2 * inner, 2),))
                for first in (0, 1)
            )
            yield Expert(gate=gate, up=up, down=Matrix((down,), (down_bias,)))

    def _stack(
        self, name: str, count: int, outputs: int, inputs: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each expert's weights and bias. Unquantized weights are stored as [inputs, outputs]."""
        if self.has(f"{name}_blocks"):
            weights = map(self.checkpoint.mxfp4(name, count, outputs, inputs).entry, range(count))
        else:
            stack = self.tensor(name, count, inputs, outputs)
            weights = map(Tensor.transposed, map(stack.entry, range(count)))
        biases = map(self.tensor(f"{name}_bias", count, outputs).entry, range(count))
        return zip(weights, biases, strict=True)
