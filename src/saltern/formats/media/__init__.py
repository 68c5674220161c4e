"""Turns callers' images, video and audio into pixels and samples. Start at `reader.py`."""
