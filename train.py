"""`simcse-st train`, from a checkout."""

import sys

from simcse_st.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
