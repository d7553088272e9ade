"""The command line as a program, which `python -m flows.NAME` hands over to."""

import sys

from flows.cli import main

sys.exit(main())
