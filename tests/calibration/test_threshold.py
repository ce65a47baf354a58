import math

import numpy as np
from numpy.testing import assert_array_equal

from inlier.calibration.distribution import Threshold


def test_clamp_changes_only_p_values_that_contradict_the_verdict():
    scores = np.array([-3.0, -1.0, 0.0, 2.0])
    p_values = np.array([0.01, 0.05, 0.049, 0.7])
    clamped = Threshold(score=0.0, reject_rate=0.05).clamp_p_values(p_values, scores)
    assert_array_equal(clamped, [0.01, math.nextafter(0.05, 0), 0.05, 0.7])
