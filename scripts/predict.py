"""The same as `metasplit predict`."""

import sys

from metasplit.commands.main import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
