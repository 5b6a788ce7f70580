"""Data set discovery, the first step of `extract`: directory scans, labels files and train/test splits."""
