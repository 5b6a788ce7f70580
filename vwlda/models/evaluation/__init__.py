"""Evaluation of fitted models: held-out perplexity, model selection and recovery of planted parts."""
