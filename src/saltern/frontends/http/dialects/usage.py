"""The token counts of one request, over all its prompts and choices."""

from dataclasses import dataclass

from saltern.frontends.outputs import RequestOutput


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # among the prompt tokens
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # among the completion tokens
    accepted_tokens: int = 0
    rejected_tokens: int = 0

    def add_prompt(self, result: RequestOutput) -> None:
        self.prompt_tokens += len(result.prompt_token_ids)
        self.cached_tokens += result.cached_tokens

    def add_output(self, result: RequestOutput, counted: "Usage") -> None:
        """Add what a result has gained since `counted`, and bring that up to date."""
        self.completion_tokens += result.completion_tokens - counted.completion_tokens
        self.reasoning_tokens += result.reasoning_tokens - counted.reasoning_tokens
        self.accepted_tokens += result.accepted_prediction_tokens - counted.accepted_tokens
        self.rejected_tokens += result.rejected_prediction_tokens - counted.rejected_tokens
        counted.completion_tokens = result.completion_tokens
        counted.reasoning_tokens = result.reasoning_tokens
        counted.accepted_tokens = result.accepted_prediction_tokens
        counted.rejected_tokens = result.rejected_prediction_tokens
