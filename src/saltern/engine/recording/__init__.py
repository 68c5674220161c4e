"""From a step's logits to tokens, endings and deltas."""
