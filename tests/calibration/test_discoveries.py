import numpy as np
import pytest

import inlier
from inlier.calibration.discoveries import flag_discoveries


def test_flags_match_step_up_procedure():
    p_values = np.random.default_rng(0).random(200) ** 3
    cutoff = max(p for rank, p in enumerate(sorted(p_values), 1) if p <= 0.1 * rank / 200)
    assert flag_discoveries(p_values, 0.1).tolist() == (p_values <= cutoff).tolist()
    assert flag_discoveries([], 0.1).tolist() == []


@pytest.mark.parametrize(("row_count", "anomaly_count"), [(500, 30), (60, 30), (500, 0)])
def test_the_false_discovery_rate_holds_on_average(row_count, anomaly_count):
    rng = np.random.default_rng(0)
    false_discovery_fractions = []
    true_positives = 0
    for _ in range(150):
        model = inlier.OneClassKNN().fit(rng.normal(size=(row_count, 4)))
        batch = rng.normal(size=(300, 4))
        batch[:anomaly_count] += 3
        flags = flag_discoveries(model.p_values(batch), 0.2)
        false_discovery_fractions.append(flags[anomaly_count:].sum() / max(flags.sum(), 1))
        true_positives += flags[:anomaly_count].sum()
    assert np.mean(false_discovery_fractions) <= 0.2
    assert true_positives >= 0.8 * 150 * anomaly_count


@pytest.mark.parametrize(("p_values", "fdr"), [([0.1, np.nan], 0.1), ([[0.1]], 0.1), ([2], 0.1), ([0.1], 1)])
def test_invalid_input_raises(p_values, fdr):
    with pytest.raises(ValueError, match="must"):
        flag_discoveries(p_values, fdr)
