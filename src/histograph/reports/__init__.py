"""Pictures and tables made from result records."""
