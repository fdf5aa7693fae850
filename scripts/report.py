"""The same as `metasplit report`."""

import sys

from metasplit.commands.main import main

if __name__ == "__main__":
    main(["report", *sys.argv[1:]])
