"""Numerical routines of the models: count blocks, Dirichlet and Gaussian distributions, and special functions."""
