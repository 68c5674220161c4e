"""Speech to text with Whisper: its spectrogram, its prompts, and the segments of its answers."""
