"""The same as `metasplit evaluate`."""

import sys

from metasplit.commands.main import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
