"""One table of tile encoders, and the runtimes that execute them."""
