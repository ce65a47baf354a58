import os

import joblib
import numpy as np
import pytest
from distributed import Client, LocalCluster
from sklearn.neighbors import KNeighborsClassifier

from inlier import OneClassKNN, PerSubject
from inlier._utils.parallel import run_jobs
from inlier.evaluation import evaluate_classifier, evaluate_detector, evaluate_subjects


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("dask"),
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_dask_workers_match_serial_results(client):
    subject_ids = np.arange(240) % 6
    X = np.random.default_rng(0).normal(size=(240, 3)) + subject_ids[:, None]

    def compute_results():
        enrolled = PerSubject(OneClassKNN(), accept_rate=0.05).fit(X, subject_ids)
        subjects = evaluate_subjects(OneClassKNN(), X, subject_ids)
        return (
            evaluate_detector(OneClassKNN(), X, subject_ids, normal=0),
            subjects,
            [trial.scores.tolist() for trial in subjects.trials],
            evaluate_classifier(KNeighborsClassifier(), X, subject_ids),
            enrolled.enrolments_,
            enrolled.p_values(X + 0.5, subject_ids).tolist(),
        )

    serial_results = compute_results()
    with joblib.parallel_config(backend="dask"):
        assert set(run_jobs(os.getpid, [()] * 8, 8, None, None)) <= set(client.run(os.getpid).values())
        assert compute_results() == serial_results
