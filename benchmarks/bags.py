"""Synthetic feature files shaped like prostate biopsies. They serve for timing, and say nothing about accuracy."""

import h5py
import numpy as np

PANDA_SLIDES, WIDTH, GRADES = 10_616, 768, 6


def biopsy_coords(tiles, rng):
    """A core four tiles wide that wanders down the slide."""
    rows, columns = np.divmod(np.arange(tiles), 4)
    drift = np.cumsum(rng.integers(-1, 2, rows[-1] + 1))
    return 256 * np.stack([columns + drift[rows] - drift.min(), rows], axis=1)


def synthetic_cohort(root, slides, tiles, width=WIDTH, seed=1):
    """`slides` bags of about `tiles` tiles and `labels.csv`, unless they are there already."""
    folder = root / f"{slides}x{tiles}x{width}-{seed}"
    if (folder / "labels.csv").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    pool, looks = (rng.standard_normal((rows, width), np.float32) for rows in (100_000, GRADES))
    for number in range(slides):
        count = max(int(tiles * rng.gamma(6) / 6), 4)
        features = pool[rng.integers(len(pool), size=count)] + 0.3 * rng.standard_normal(width, np.float32)
        features[: count // 3] += 0.1 * looks[number % GRADES]
        with h5py.File(folder / f"{number:06}.h5", "w") as file:
            file["features"], file["coords"] = features, biopsy_coords(count, rng)
    rows = "".join(f"{number:06},{number % GRADES}\n" for number in range(slides))
    (folder / "labels.csv").write_text(f"slide_id,isup_grade\n{rows}")
    return folder
