"""Print a vision model's mean KL from transformers, on generated images that are cut into tiles.

python -m tests.models.compare_images OWNER/MODEL [int8 int4]
"""

import sys

from saltern.formats.hub import find_model
from tests.media.samples import picture
from tests.models.reference import mean_kl, saltern_logprobs
from tests.models.vision_reference import example
from tests.tiny_vision import IMAGE_TOKEN

if __name__ == "__main__":
    folder = find_model(sys.argv[1])
    case = example(folder, [picture(800, 300), picture(300, 400, 1)], size={"longest_edge": 1024})
    text = len(case.tokens) - case.tokens[::-1].index(IMAGE_TOKEN)
    print(f"{len(case.tiles)} tiles, {len(case.tokens)} tokens")
    for quantization in ("none", *sys.argv[2:]):
        ours = saltern_logprobs(folder, case.tokens, tiles=case.tiles, quantization=quantization)
        everywhere, after = (mean_kl(case.logprobs[at:], ours[at:]) for at in (0, text))
        print(f"{quantization}: {everywhere:.1e}, and {after:.1e} on the text after the images")
