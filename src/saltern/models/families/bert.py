"""BERT, RoBERTa and XLM-RoBERTa: one architecture, but for position numbers and tensor names."""

from dataclasses import dataclass

from saltern.backends.ops import Activation
from saltern.models.architecture import ACTIVATIONS, MAX_LAYERS, MAX_WIDTH, read_width
from saltern.models.config import Config

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "position_embedding_type": "absolute",
    "pad_token_id": 1,  # only RoBERTa's matters
    "num_labels": 2,
}
_CLASSIFIER = "ForSequenceClassification"
_CLASSES = ("Model", "ForMaskedLM", "ForPreTraining", _CLASSIFIER)


@dataclass(frozen=True, slots=True, kw_only=True)
class EncoderArchitecture:
    vocab_size: int
    positions: int  # rows of the table
    padding_token: int | None  # see `Positions`
    token_types: int
    hidden: int
    inner: int
    heads: int
    layers: int
    activation: Activation
    epsilon: float
    labels: tuple[str, ...]  # empty unless it has a classifier
    prefix: str  # of the body's tensors, in a checkpoint with a head
    classifier: tuple[str, str]  # the names of that head's two layers


def read_bert(config: Config) -> EncoderArchitecture:
    family = config.values["model_type"]
    config = config.with_defaults(
        _DEFAULTS | {"vocab_size": 50265 if family == "roberta" else 30522}
    )
    config.choice("position_embedding_type", ("absolute",))
    config.forbid("is_decoder")
    config.forbid("add_cross_attention")
    hidden, heads = read_width(config, "hidden_size", "num_attention_heads")
    positions, roberta = config.integer("max_position_embeddings"), family != "bert"
    padding = config.integer("pad_token_id", least=0, most=positions - 2) if roberta else None
    return EncoderArchitecture(
        vocab_size=config.integer("vocab_size"),
        positions=positions,
        padding_token=padding,
        token_types=config.integer("type_vocab_size"),
        hidden=hidden,
        inner=config.integer("intermediate_size"),
        heads=heads,
        layers=config.integer("num_hidden_layers", most=MAX_LAYERS),
        activation=ACTIVATIONS[config.choice("hidden_act", tuple(ACTIVATIONS))],
        epsilon=config.number("layer_norm_eps"),
        labels=_read_labels(config) if _has_classifier(config) else (),
        prefix="roberta." if roberta else "bert.",
        classifier=(
            ("classifier.dense", "classifier.out_proj")
            if roberta
            else ("pooler.dense", "classifier")
        ),
    )


def _has_classifier(config: Config) -> bool:
    classes = config.values.get("architectures") or ["Model"]
    if not (isinstance(classes, list) and str(classes[0]).endswith(_CLASSES)):
        raise config.refuse("architectures", f"one of ...{', ...'.join(_CLASSES)}")
    return str(classes[0]).endswith(_CLASSIFIER)


def _read_labels(config: Config) -> tuple[str, ...]:
    names = config.section("id2label").values
    if not names:
        return tuple(f"LABEL_{n}" for n in range(config.integer("num_labels", most=MAX_WIDTH)))
    if set(names) != {str(n) for n in range(len(names))}:
        raise config.refuse("id2label", "numbered from 0 without gaps")
    return tuple(str(names[str(n)]) for n in range(len(names)))
