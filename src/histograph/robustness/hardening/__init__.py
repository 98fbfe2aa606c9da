"""Adversarial training of an encoder on the user's own tiles, and of a grader on top of it."""
