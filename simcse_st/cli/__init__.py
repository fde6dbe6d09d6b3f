"""The command line: argument parsing, result formatting and exit codes."""
