"""Slides composed of real prostate patches (Arvaniti et al. 2018), with a known grade and tumour position."""

import json

import numpy as np
from PIL import Image

from histograph.slides.writing import write_pyramid

PATCH_PX, PATCH_MPP = 384, 0.45
COLUMNS, ROWS = 5, 3
PATTERNS = {0: (), 1: (3, 3), 2: (3, 4), 3: (4, 3), 4: (4, 4), 5: (5, 4)}
"""ISUP grade to primary and secondary Gleason pattern."""
PARTS = {"train": (slice(0, 28), 10), "validation": (slice(28, 36), 2), "test": (slice(36, 50), 4)}
"""Which of each class's 50 patches a part may use, and its slides for each grade."""


def compose(patches, folder, part):
    """Write one part's slides and labels, unless they exist. Returns each slide's grid of tumour patches."""
    truth_file = folder / f"{part}.json"
    if not truth_file.exists():
        share, per_grade = PARTS[part]
        rng = np.random.default_rng(list(PARTS).index(part))
        pools = {
            pattern: np.random.default_rng(0).permutation(sorted((patches / name).glob("*.jpg")))[share]
            for pattern, name in {0: "Benign", 3: "Gleason3", 4: "Gleason4", 5: "Gleason5"}.items()
        }
        truth, labels = {}, ["slide_id,isup_grade"]
        for grade in PATTERNS:
            for number in range(per_grade):
                name, grid = f"{part}-{grade}-{number}", _layout(PATTERNS[grade], rng)
                rows = [np.hstack([_patch(pools[pattern], rng) for pattern in row]) for row in grid]
                write_pyramid(folder / part / f"{name}.tiff", np.vstack(rows), PATCH_MPP)
                truth[name] = (grid > 0).tolist()
                labels.append(f"{name},{grade}")
        (folder / f"{part}.csv").write_text("\n".join(labels))
        truth_file.write_text(json.dumps(truth))
    return {name: np.array(grid) for name, grid in json.loads(truth_file.read_text()).items()}


def tumour_shares(grid, coords, tile_px):
    """How much of each tile's tissue is tumour. Tiles do not line up with patches."""
    tumour = np.kron(grid, np.ones((PATCH_PX, PATCH_PX), bool))
    return np.array([tumour[y : y + tile_px, x : x + tile_px].mean() for x, y in coords.astype(int)])


def _layout(patterns, rng):
    """One focus of 3 to 9 patches around a random point, two thirds of it the primary pattern."""
    grid = np.zeros(ROWS * COLUMNS, int)
    if patterns:
        cells = np.indices((ROWS, COLUMNS)).reshape(2, -1).T
        nearest = np.argsort(np.linalg.norm(cells - rng.uniform(0, (ROWS - 1, COLUMNS - 1)), axis=1))
        size = rng.integers(3, 10)
        grid[nearest[:size]] = patterns[1]
        grid[nearest[: -(-2 * size // 3)]] = patterns[0]
    return grid.reshape(ROWS, COLUMNS)


def _patch(pool, rng):
    with Image.open(rng.choice(pool)) as image:
        return np.rot90(np.asarray(image.convert("RGB")), rng.integers(4))[:: rng.choice([1, -1])]
