"""A backend that says given tokens, for texts and lengths that the tiny model cannot give."""

from saltern.backends.runner import Footprint
from saltern.formats.vocabulary import Vocabulary
from tests.engine.rig import Rig, make_prompt, make_request

WORDS = Vocabulary(pieces=(b"x",) * 40_000, special=frozenset())
NEW_TEXT = make_prompt(4000, seed=-1)


class Script:
    """Every choice of every request answers with `tokens`."""

    footprint = Footprint(
        backend="script", cpu_tier="scalar", threads=1, weight_bytes=0, kv_bytes_per_token=1
    )
    fingerprint = "script"
    media_encoder = None

    def __init__(self, tokens):
        self.tokens = tokens

    def scratch_bytes(self, capacity):
        return 0

    def load(self, capacity, progress):
        return self

    def forward(self, slices):
        pass

    def sample(self, draws):
        return [self.tokens[draw.length - draw.prompt_length] for draw in draws]

    def score(self, scores):
        raise AssertionError("a script has no logprobs")

    def copy_block(self, source, target):
        pass

    read_block = write_block = None  # it has no disk tier


def scripted_rig(tokens=NEW_TEXT, *, blocks=2048, **options):
    rig = Rig(Script(tokens), WORDS, max_positions=min(8192, 16 * blocks), blocks=blocks, **options)
    rig.clock.jitter = 0.25
    return rig


def plain_request(prompt, **sampling):
    return make_request(prompt, logprobs=None, **sampling)
