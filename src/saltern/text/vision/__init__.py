"""Images and video in a prompt: the parts that name them, and each family's layout of tiles."""
