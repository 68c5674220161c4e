import pytest

from saltern.contracts.client import EngineInfo
from saltern.contracts.sampling import SamplingParams
from saltern.contracts.state.board import Board
from saltern.frontends.served import ServedModel
from saltern.text.chat_files import load_chat_template
from saltern.text.tokenizer import Tokenizer
from tests.frontends.replay import ReplayEngine
from tests.tiny import SMOL_VOCAB_SIZE


@pytest.fixture(scope="session")
def served(smol) -> ServedModel:
    """SmolLM2's text side, with a context of 256 tokens and an engine that has nothing to say."""
    tokenizer = Tokenizer(smol, vocab_size=SMOL_VOCAB_SIZE)
    info = EngineInfo(
        fingerprint="replay",
        vocab_size=SMOL_VOCAB_SIZE,
        max_model_len=256,
        max_num_seqs=4,
        max_num_batched_tokens=64,
        block_size=16,
        backend="replay",
        cpu_tier="scalar",
        threads=1,
        weight_bytes=0,
        kv_cache_bytes=0,
        pid=0,
    )
    return ServedModel(
        name="smol",
        engine=ReplayEngine([]),
        control=None,
        monitor=Board(),
        info=info,
        tokenizer=tokenizer,
        chat_template=load_chat_template(smol, tokenizer, None),
        defaults=SamplingParams(),
    )
