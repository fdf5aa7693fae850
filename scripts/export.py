"""The same as `metasplit export`."""

import sys

from metasplit.commands.main import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
