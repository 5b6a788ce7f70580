"""The HTML report, and the plot of `tune`.

`content.write_html_report` writes the report as one file: a JSON document, and the scripts in assets/ that render it.
"""
