"""Loaders that turn any input (images, features or word tables) into batches of decoded images or visual words."""
