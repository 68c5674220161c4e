"""The `saltern` command. A subcommand's code is imported only when it runs."""

from saltern.launch.cli.running import main

__all__ = ["main"]
