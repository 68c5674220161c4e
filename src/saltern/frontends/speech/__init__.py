"""Transcription, for every frontend."""
