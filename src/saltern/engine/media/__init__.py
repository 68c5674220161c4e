"""Runs the media encoder between steps, and hands its rows to the prompts that need them."""
