"""Supervised generative models, which classify by Bayes' rule: bag, author-topic, constellation and scene."""
