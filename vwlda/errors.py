"""Exceptions for errors that the user can correct. Each message is one line that names the cause and the remedy."""


class VwldaError(Exception):
    """An input or output cannot be used. The command line exits with status 1."""


class SettingError(VwldaError, ValueError):
    """An option has an invalid value or conflicts with another option. The command line exits with status 2."""
