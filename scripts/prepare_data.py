"""The same as `metasplit prepare_data`."""

import sys

from metasplit.commands.main import main

if __name__ == "__main__":
    main(["prepare_data", *sys.argv[1:]])
