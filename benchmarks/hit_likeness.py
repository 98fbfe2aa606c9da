"""Whether hits look like their query, or only share its predicted label. Run `retrieval.py` first.

A hit's place is the share of other patients' images that are nearer to the query, by standardised mean features alone.
"""

import numpy as np
from common import arguments, row
from default_encoder import case_of, collection_of
from scipy.spatial.distance import cdist

from histograph.features.reading import read_bag
from histograph.retrieval.evaluation import SearchProtocol, run_protocol


def main():
    args = arguments(__doc__).parse_args()
    row("cohort", "median place of a hit", "of any image with the query's label")
    for name in ("bach", "breakhis"):
        bags = [read_bag(path) for path in sorted((args.work / name).glob("*.h5"))]
        cohort = collection_of(bags, {image.stem: case_of(image) for image in (args.data / name).rglob("*.jpg")})
        means, groups = cohort.examples.descriptors[:, 0], cohort.patients.groups
        is_other = groups[:, None] != groups
        distances = np.where(is_other, cdist(means, means, "seuclidean"), np.inf)
        places = distances.argsort(axis=1).argsort(axis=1) / is_other.sum(axis=1, keepdims=True)
        found = run_protocol(cohort.examples, "default", SearchProtocol())
        alike = is_other & (cohort.labels[:, None] == cohort.labels)
        row(name, np.median(places[found.queries[:, None], found.hits]), np.median(places[alike]))


if __name__ == "__main__":
    main()
