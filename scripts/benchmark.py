"""The same as `metasplit benchmark`."""

import sys

from metasplit.commands.main import main

if __name__ == "__main__":
    main(["benchmark", *sys.argv[1:]])
