"""Feature files, and the pipeline that makes them from slides."""
