"""The 95% interval of a share, such as an accuracy, among slides of which some are one patient's."""

import numpy as np
from scipy.special import betaincinv, stdtrit

from histograph.arrays import Floats, Integers


def share_interval(values: Floats, groups: Integers) -> tuple[float, float] | None:
    """For the mean of `values` in [0, 1]. None for a single patient.

    It is Clopper and Pearson's exact interval, for as many independent slides as would vary as much as these
    patients do (Korn and Graubard 1998). Where nothing varies, each patient counts once.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    slides, patients, share = len(values), int(groups.max()) + 1, float(np.mean(values))
    if patients < 2:
        return None
    variance = float(np.square(np.bincount(groups, values - share)).sum()) / slides**2
    count = float(patients)
    if variance > 1e-15:
        doubt = (stdtrit(slides - 1, 0.975) / stdtrit(patients - 1, 0.975)) ** 2
        count = min(share * (1 - share) / variance, slides) * doubt
    right, wrong = share * count, (1 - share) * count
    low = betaincinv(right, wrong + 1, 0.025) if right > 0 else 0
    return float(low), float(betaincinv(right + 1, wrong, 0.975) if wrong > 0 else 1)
