"""The same as `metasplit simulate`."""

import sys

from metasplit.commands.main import main

if __name__ == "__main__":
    main(["simulate", *sys.argv[1:]])
