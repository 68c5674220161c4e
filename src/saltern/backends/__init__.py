"""What a model computes with, and the implementations that do the computing."""
