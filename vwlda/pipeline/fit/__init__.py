"""The `fit` command. `command` runs the stage, and calls `initialization`, `classifier` and `reference`."""
