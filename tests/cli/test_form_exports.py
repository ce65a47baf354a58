"""Exports with one row per form, in which a missingness pattern recurs."""

import numpy as np
import pandas as pd


def test_export_with_one_row_per_form_keeps_its_sparse_rows(cli):
    is_repeat = np.arange(240) % 8 == 7
    table = pd.DataFrame(np.random.default_rng(0).normal(50, 5, (240, 10)).round(2)).add_prefix("lab_")
    table[is_repeat] = np.nan
    table.insert(0, "redcap_repeat_instrument", np.where(is_repeat, "visit_notes", ""))
    table.insert(1, "redcap_repeat_instance", np.where(is_repeat, 1, np.nan))
    table.to_csv("forms.csv", index=False)
    cli("fit forms.csv -o m")
    assert set(np.array(cli("predict m forms.csv").column("prediction"))[is_repeat]) == {"normal"}
