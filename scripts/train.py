"""The same as `lit-rl train`."""

import sys

from lit_rl.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
