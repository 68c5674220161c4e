"""The supervisor and its children, and how they find and hear each other."""
