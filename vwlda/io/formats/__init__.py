"""Readers and writers of the files that the pipeline stages exchange, with fingerprints and atomic writes."""
