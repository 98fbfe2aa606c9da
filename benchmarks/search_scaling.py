"""Searching 1,000,000 synthetic clustered vectors, from query features to hits with their metadata.

The peer is exact search in Faiss over the same embedded vectors, already in memory and without metadata.
"""

import shutil
import time
from pathlib import Path

import faiss
import numpy as np
from common import arguments, row

from histograph.cohort.labels import Case
from histograph.features.bag import Bag
from histograph.features.recipe import Recipe
from histograph.retrieval.editing import edit_archive
from histograph.retrieval.levels import Level
from histograph.retrieval.queries import Query
from histograph.retrieval.searching import Searcher
from histograph.retrieval.store import open_store

TILES, WIDTH, CLUSTERS, QUERIES, K = 100, 384, 2000, 100, 5


def main():
    parser = arguments(__doc__, needs_data=False)
    parser.add_argument("--vectors", type=int, default=1_000_000)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    # Clusters lie in 32 dimensions, so that they have near neighbours as real features do.
    centres = (rng.normal(size=(CLUSTERS, 32)) @ rng.normal(size=(32, WIDTH)) / 32**0.5).astype(np.float32)

    def draw(count):
        return centres[rng.integers(CLUSTERS, size=count)] + 0.7 * rng.standard_normal((count, WIDTH), np.float32)

    folder, vectors = args.work / "million", draw(args.vectors)
    shutil.rmtree(folder, ignore_errors=True)
    start = time.perf_counter()
    with edit_archive(folder) as editor:
        editor.refit("standardised")
        for number, features in enumerate(vectors.reshape(-1, TILES, WIDTH)):
            case = Case("ab"[number % 2], f"p{number}", other_columns={"site": str(number % 7)})
            editor.add(Bag(str(number), Path(f"{number}.npy"), features, Recipe(WIDTH)), case)
    built = time.perf_counter() - start

    with open_store(folder) as store:
        searcher, embedding, queries = Searcher(store, K), Level.load(store, "tile").embedding, draw(QUERIES)[:, None]
        exact = faiss.IndexFlatL2(WIDTH)
        exact.add(embedding.embed(vectors[:, None]))
        searcher.search(Query("warm", draw(1)), "tile")
        start = time.perf_counter()
        answers = [searcher.search(Query("q", query), "tile") for query in queries]
        ours = (time.perf_counter() - start) / QUERIES
        embedded, start = embedding.embed(queries), time.perf_counter()
        nearest = [exact.search(query[None], 2 * K)[1][0] for query in embedded]
        theirs = (time.perf_counter() - start) / QUERIES

    wanted = [list(dict.fromkeys(map(str, rows // TILES)))[:K] for rows in nearest]  # distinct cases, as ours are
    recall = np.mean([len({hit.id for hit in a.hits} & set(w)) / K for a, w in zip(answers, wanted, strict=True)])
    row("vectors", "building, s", "Histograph, ms", "exact, ms", "ratio", "recall@5")
    row(args.vectors, round(built), 1000 * ours, 1000 * theirs, round(theirs / ours), recall)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
