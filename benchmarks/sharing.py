"""How far `export --to shareable` moves a model's answers on new patients, and what its landmarks still give away."""

import numpy as np
import torch
from common import arguments, row
from sklearn.metrics import roc_auc_score

import histograph
from histograph.cohort.names import patient_in_name
from histograph.features.reading import read_bag
from histograph.grading.batch import Batch, Sample
from histograph.grading.grader import Grader
from histograph.grading.summary_head import _whitened, summarise
from histograph.regression.formulas import unit_length


@torch.no_grad()
def membership(grader, samples):
    """How much of each slide's summary lies in the span of the summary heads' landmarks, at most over the members."""
    scores = []
    for member in grader.members:
        head = member.summary_head
        summaries = torch.cat([summarise(member.standardise(Batch.of([sample]))) for sample in samples])
        z = unit_length((_whitened(summaries, head.whitening) - head.regression.centre) * head.regression.scale)
        _, sizes, axes = torch.linalg.svd(head.regression.landmarks, full_matrices=False)
        scores.append((z @ axes[sizes > 1e-4].T).norm(dim=1))
    return torch.stack(scores).amax(dim=0).numpy()


def main():
    parser = arguments(__doc__)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    row(
        "cohort",
        "new slides",
        "probability moved: mean",
        "most",
        "grades changed",
        "votes changed",
        "heat moved",
        "membership AUROC: original",
        "shareable",
    )
    for cohort in ("bach", "tcga-prad", "tcga-brca"):
        data, work = args.data / cohort, args.work / "sharing" / cohort
        files = sorted(data.rglob("*.pt")) or sorted(
            histograph.extract(data, out=args.work / cohort).folder.glob("*.h5")
        )
        patients = [patient_in_name(file.name) or file.name for file in files]
        held_out = set(np.random.default_rng(args.seed).permutation(sorted(set(patients)))[::4])
        is_new = np.array([patient in held_out for patient in patients])
        old, new = ([file for file, own in zip(files, side, strict=True) if own] for side in (~is_new, is_new))
        histograph.train(old, labels=data / "labels.csv", out=work / "model", overwrite=True)
        moved = histograph.export([work / "model", *new], to="shareable", out=work / "shared", overwrite=True).moved
        graders, samples = (
            [Grader.load(work / name) for name in ("model", "shared")],
            [Sample.of(read_bag(f)) for f in files],
        )
        tested = [sample for sample, own in zip(samples, is_new, strict=True) if own]
        votes = np.array([[grader.safeguards.voter.vote(sample)[0] for sample in tested] for grader in graders])
        heats = [torch.cat([grader.tile_scorer(sample.x) for sample in tested]) for grader in graders]
        changes = int((votes[0] != votes[1]).sum()), float((heats[0] - heats[1]).abs().mean())
        aurocs = [float(roc_auc_score(~is_new, membership(grader, samples))) for grader in graders]
        row(cohort, moved.slides, moved.mean, moved.largest, moved.grades_changed, *changes, *aurocs)


if __name__ == "__main__":
    main()
