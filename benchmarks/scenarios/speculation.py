"""Times speculation on against off, where it should pay and where it cannot."""

import uuid
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from benchmarks.shared.contenders import Setup, saltern_command
from benchmarks.shared.process import Server, running
from benchmarks.shared.streams import Reply, complete, random_request
from saltern.launch.commands.bench.timing import BenchError

_PASSAGE = (
    "Every spring, Martha opens the sluice gates and lets the tide into the shallow ponds behind "
    "the sea wall. The water stands there for weeks while the sun and the wind carry most of it "
    "away. When the brine is strong enough to float an egg, she moves it to smaller basins lined "
    "with clay. A thin crust forms on calm afternoons, and it must be skimmed off before evening, "
    "or the dew will sink it. The coarse crystals underneath are raked into heaps and left to "
    "drain on wooden boards. Rain is the great enemy of the trade, since one storm can undo the "
    "work of a month. For that reason Martha watches the western sky more closely than any sailor "
    "does. In autumn the harvest is packed into sacks, weighed at the village hall, and sold to "
    "bakers and cheese makers along the coast. Then the ponds are flooded to protect them from "
    "frost, and Martha spends the winter mending her tools."
)
_EDITED = _PASSAGE.replace("Martha", "Helen")
_LEAST_LIKENESS = 0.9


def _chat(question: str, **sampling: object) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": question}], **sampling}


def speculation(setup: Setup, bits: int, rounds: int) -> Iterator[str]:
    ask = "Change the name Martha to Helen in this text, and keep the rest unchanged:"
    edit = _chat(f"{ask}\n\n{_PASSAGE}", temperature=0, max_tokens=256)
    story = "Tell a long story about a journey."
    fresh = _chat(story, temperature=1, top_p=1, seed=1, max_tokens=192, ignore_eos=True)
    with (
        running(saltern_command(setup, bits=bits, speculative="none")) as plain,
        running(saltern_command(setup, bits=bits, speculative="ngram")) as drafting,
    ):
        for server in (plain, drafting):
            complete(server, random_request(16, 4))
        off, on = _alternate(plain, drafting, edit, rounds)
        likeness = SequenceMatcher(None, _EDITED.split(), on.text.split(), autojunk=False).ratio()
        if likeness < _LEAST_LIKENESS:
            raise BenchError(f"The model did not give the passage back. It wrote: {on.text!r}")
        edits = f"{on.text.count('Helen')} of {_EDITED.count('Helen')} edits made"
        yield f"passage back ({likeness:.0%} of words right, {edits}): {_describe(off, on)}"
        yield f"fresh text: {_describe(*_alternate(plain, drafting, fresh, rounds))}"


def _alternate(
    plain: Server, drafting: Server, body: Mapping[str, Any], rounds: int
) -> tuple[Reply, Reply]:
    """Each server's fastest reply. A new salt keeps the prompt out of the prefix cache."""
    replies = [
        complete(server, {**body, "cache_salt": uuid.uuid4().hex})
        for _ in range(rounds)
        for server in (plain, drafting)
    ]
    if len({reply.text for reply in replies}) > 1:
        raise BenchError("The answers with and without speculation differ.")
    off, on = (min(replies[side::2], key=lambda reply: reply.wall_s) for side in (0, 1))
    return off, on


def _describe(off: Reply, on: Reply) -> str:
    drafts = on.usage["completion_tokens_details"]
    return (
        f"{off.wall_s:.3f} s off, {on.wall_s:.3f} s on, {off.wall_s / on.wall_s:.3f}x "
        f"({on.decode_rate / off.decode_rate:.3f}x after the first token); the same "
        f"{on.usage['completion_tokens']} tokens, with {drafts['accepted_prediction_tokens']} "
        f"drafted tokens accepted and {drafts['rejected_prediction_tokens']} rejected"
    )
