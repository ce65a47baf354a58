"""`python -m inlier` is the `inlier` command."""

import sys

from inlier.cli import main

if __name__ == "__main__":
    sys.exit(main())
