"""A module for each family: how its config is read, and how its tensors are named."""
