"""The same as `metasplit train`."""

import sys

from metasplit.commands.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
