"""Reading and writing pixels, finding tissue, and cutting tiles."""
