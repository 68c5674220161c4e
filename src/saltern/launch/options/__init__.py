"""From flags, variables, a config file or keywords to the checked options of a command."""
