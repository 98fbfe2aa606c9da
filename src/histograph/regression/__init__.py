"""Kernel regression and calibration, which grading and retrieval share."""
