"""Grading slides from their features: models, training, metrics and explanation."""
