"""The parts of an image tower, which a family joins to its decoder."""
