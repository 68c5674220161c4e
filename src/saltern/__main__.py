"""`python -m saltern` is the `saltern` command."""

import sys

from saltern.launch.cli import main

sys.exit(main())
