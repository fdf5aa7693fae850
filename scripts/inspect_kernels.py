"""The same as `metasplit inspect_kernels`."""

import sys

from metasplit.commands.main import main

if __name__ == "__main__":
    main(["inspect_kernels", *sys.argv[1:]])
