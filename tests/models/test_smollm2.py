"""The real SmolLM2 models predict what transformers predicts. `-s` prints the figures."""

import pytest
from transformers import AutoTokenizer

from saltern.formats.hub import find_model
from tests.models.reference import MAX_MEAN_KL, mean_kl, reference_logprobs, saltern_logprobs

PROSE = """\
A saltern is a place where salt is won from sea water. On a flat, windy coast the work begins in \
spring, when the keepers mend the clay banks that the winter storms have worn away. At the highest \
tide they open a wooden gate and let the sea into the first pond, where sand and weed settle out. \
From there the water creeps through a chain of ever shallower basins, losing a little to the sun \
each day. A litre of ordinary sea water holds about 35 grams of salt; by the last basin it holds \
nearly ten times as much, and tiny algae have turned it the colour of a rose.

"You cannot hurry it," the oldest keeper told me. She had worked the same twelve pans since 1974, \
as her father had before her. "If you rake too early, you get mud. If you wait too long, the salt \
turns bitter, and nobody will buy it." I asked how she knew when the moment had come. She dipped \
a finger in the brine, rubbed it against her thumb, and shrugged.

One thunderstorm can undo the work of three weeks, so everyone watches the western sky. When the \
weather holds, the crystals are drawn into small white heaps, left overnight to drain, and wheeled \
to a shed with a tarred roof. By the end of September a good pan has given more than a tonne. Then \
the gates are opened again, the marsh is flooded against the frost, and the wading birds come back \
to have the place to themselves until March."""


@pytest.mark.parametrize("size", ["135M", "360M"])
def test_smollm2_matches_transformers(size):
    folder = find_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    tokens = AutoTokenizer.from_pretrained(folder).encode(PROSE)
    divergence = mean_kl(reference_logprobs(folder, tokens), saltern_logprobs(folder, tokens))
    print(f"{len(tokens)} tokens, mean KL {divergence:.1e}")
    assert len(tokens) > 300
    assert divergence < MAX_MEAN_KL
