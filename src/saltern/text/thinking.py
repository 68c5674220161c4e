"""Passes a request's wishes about thinking to a template, or refuses them."""

from collections.abc import Collection
from typing import Any

from saltern.contracts.errors import InvalidRequest
from saltern.text.conversation import Conversation
from saltern.text.parsers.format import ThinkingFormat

SWITCHES = ("enable_thinking", "thinking")
"""Qwen's name for the variable, and DeepSeek's."""

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def thinking_variables(
    conversation: Conversation, inputs: Collection[str], thinking: ThinkingFormat | None
) -> dict[str, Any]:
    """`inputs` are the variables that the template reads."""
    wanted, effort = conversation.enable_thinking, conversation.reasoning_effort
    if wanted is not None and not isinstance(wanted, bool):
        raise InvalidRequest("enable_thinking must be true or false", param="enable_thinking")
    switches = [name for name in SWITCHES if name in inputs]
    variables: dict[str, Any] = {}
    if effort is not None:
        param = "reasoning_effort"
        known = (thinking and thinking.efforts) or _EFFORTS
        if effort not in known:
            raise InvalidRequest(f"{param} must be one of {', '.join(known)}", param=param)
        if param in inputs:
            variables[param] = effort
        elif not switches and (effort != "none" or thinking is not None):
            message = f"{param} cannot be honoured: this model's chat template has no such setting"
            raise InvalidRequest(message, param=param)
        variables |= dict.fromkeys(switches, effort != "none")
    if wanted is not None:
        if not switches and wanted != (thinking is not None):
            reason = "does not think" if wanted else "has a chat template with no such switch"
            message = f"enable_thinking cannot be {str(wanted).lower()}: this model {reason}"
            raise InvalidRequest(message, param="enable_thinking")
        variables |= dict.fromkeys(switches, wanted)
    return variables
