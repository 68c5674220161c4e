"""Decides whose tokens each step computes, and how many."""
