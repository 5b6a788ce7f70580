"""The image classifier: features, kernel ridge regression, calibration, open-set recognition and metrics."""
