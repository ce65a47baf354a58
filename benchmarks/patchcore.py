"""Run anomalib's PatchCore on one thread: python patchcore.py DATA_DIRECTORY BACKBONE OUTPUT.npz

It runs in an environment that has anomalib, and imports nothing from this project.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from anomalib.data.utils import read_image
from anomalib.models import Patchcore


def run_patchcore(directory, backbone, output_path):
    """Use the default layers, image size, coreset ratio and neighbor count."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    module = Patchcore(backbone=backbone)
    model = module.model

    def apply_model(path):
        return model(module.pre_processor.transform(read_image(path, as_tensor=True))[None])

    with torch.no_grad():
        start = time.process_time()
        model.train()
        model.feature_extractor.eval()
        for path in sorted(directory.glob("train/good/*")):
            apply_model(path)
        model.subsample_embedding(module.coreset_sampling_ratio)
        fit_seconds = time.process_time() - start
        model.eval()
        start = time.process_time()
        results = [apply_model(path) for path in sorted(directory.glob("test/*/*"))]
        test_seconds = time.process_time() - start
    np.savez(
        output_path,
        scores=[float(result.pred_score) for result in results],
        maps=[result.anomaly_map.squeeze().numpy() for result in results],
        seconds=[fit_seconds, test_seconds],
    )


if __name__ == "__main__":
    run_patchcore(Path(sys.argv[1]), *sys.argv[2:])
