"""The commands of `saltern`, a module each. None is imported until it runs."""
