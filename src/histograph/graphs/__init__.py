"""Building graphs over tiles, and denoising signals on them. Everything is sparse."""
