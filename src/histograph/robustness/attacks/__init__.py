"""The searches for a harmful change. To add one, write a generator of candidates and declare it in `table`."""
