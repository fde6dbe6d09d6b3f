"""`simcse-st evaluate`, from a checkout."""

import sys

from simcse_st.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
