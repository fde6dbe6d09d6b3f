"""The public functions, one for each command. Their signatures and docstrings define the flags and the help text.

`--help` imports these modules, so each function imports torch, and the layers that need it, only when it is called.
"""
