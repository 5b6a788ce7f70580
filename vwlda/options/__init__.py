"""The options of every command, each declared once with its name, type, default, valid range and help text.

The command line and the Python API are both generated from these classes. The package imports no numerical library,
so that `--help` and option errors are fast.
"""
