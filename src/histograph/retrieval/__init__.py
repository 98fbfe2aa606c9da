"""Finding similar diagnosed cases: embeddings, the archive, search and its metrics."""
