"""Formatters that convert the summary dict of each command to lines of text.

Each `format_<command>_summary` takes the dict that the command's API function returned, and the command's options or
output path, and yields lines without terminators. The caller escapes control characters. Scripts parse the line of
`run` and `classify` that starts with "Accuracy", and the line of `info` that starts with "classes:".
"""
