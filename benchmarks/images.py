"""ImageDetector on the magnetic tiles: accuracy beside PatchCore, false rejections, speed and model size.

PatchCore runs if the environment variable ANOMALIB_PYTHON names a Python that has anomalib.
"""

import os
import subprocess
import tempfile
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance
from sklearn.metrics import roc_auc_score

import inlier
from benchmarks.harness import measure_time, print_header, print_row, print_target
from inlier._features.patches import cache_patch_features

PATCHCORE_BACKBONE = "wide_resnet50_2"
REJECT_RATES = 0.01, 0.05, 0.1
QUICK_RESOLUTION = 112


@contextmanager
def extract_tiles(settings):
    with tempfile.TemporaryDirectory() as directory:
        with zipfile.ZipFile(settings.data / "images/magnetic_tile.zip") as archive:
            archive.extractall(directory)
        yield Path(directory)


def create_detector(settings, **parameters):
    return inlier.ImageDetector(**{"resolution": QUICK_RESOLUTION} if settings.quick else {}, **parameters)


def is_peak_on_defect(path, anomaly_map, grid_shape):
    """Return whether the cell of `grid_shape` that holds the maximum of the map overlaps the defect mask."""
    mask_path = path.parents[2] / "masks" / path.parent.name / f"{path.stem}.png"
    mask = np.asarray(Image.open(mask_path).convert("L")) > 127
    peak = np.array(np.unravel_index(anomaly_map.argmax(), anomaly_map.shape)) + 0.5
    cell = (peak / anomaly_map.shape * grid_shape).astype(int)
    top, left = cell * mask.shape // grid_shape
    bottom, right = -(-(cell + 1) * mask.shape // grid_shape)
    return mask[top:bottom, left:right].any()


def run_patchcore(directory):
    """Return the anomaly scores, the maps, and the CPU seconds of the fit and of the test."""
    output_path = directory / "patchcore.npz"
    script = Path(__file__).with_name("patchcore.py")
    command = [os.environ["ANOMALIB_PYTHON"], "-P", script, directory, PATCHCORE_BACKBONE, output_path]
    subprocess.run(command, check=True, env=os.environ | {"TQDM_DISABLE": "1"})
    with np.load(output_path) as results:
        return results["scores"], results["maps"], results["seconds"]


def print_accuracy(name, paths, grid_shapes, scores, maps, seconds):
    """Print one row per half of the test photos. Return the AUC and the localized fraction of all of them."""
    is_defective = np.array([path.parent.name != "good" for path in paths])
    is_localized = np.array(
        [
            path.parent.name != "good" and is_peak_on_defect(path, anomaly_map, grid_shape)
            for path, anomaly_map, grid_shape in zip(paths, maps, grid_shapes, strict=True)
        ]
    )
    # Every kind has an even number of photos, so the even indices are every second photo of each kind.
    for half, rows in ("design", slice(0, None, 2)), ("held out", slice(1, None, 2)), ("all", slice(None)):
        auc = roc_auc_score(is_defective[rows], scores[rows])
        localized_fraction = is_localized[rows].sum() / is_defective[rows].sum()
        print_row(name, half, auc, localized_fraction, seconds[0], seconds[1] / len(paths))
    return auc, localized_fraction


def measure_accuracy(settings):
    """Both methods run on one thread, and their times exclude imports and loading the weights."""
    with extract_tiles(settings) as directory:
        training_paths = sorted(directory.glob("train/good/*"))
        paths = sorted(directory.glob("test/*/*"))
        detector = create_detector(settings, n_jobs=1).fit(training_paths[:3])
        start = time.process_time()
        detector.fit(training_paths)
        fit_seconds = time.process_time() - start
        inspections = detector.inspect(paths)
        seconds = fit_seconds, time.process_time() - start - fit_seconds
        scores = np.array([-inspection.score for inspection in inspections])
        maps = [inspection.patch_distances for inspection in inspections]
        shapes = [anomaly_map.shape for anomaly_map in maps]
        print_header("method", "photos", "AUC", "peak on the defect", "fit (CPU s)", "a photo (CPU s)")
        auc, localized_fraction = print_accuracy("ImageDetector", paths, shapes, scores, maps, seconds)
        if "ANOMALIB_PYTHON" in os.environ:
            *peer_results, peer_seconds = run_patchcore(directory)
            peer_auc, _ = print_accuracy("PatchCore", paths, shapes, *peer_results, peer_seconds)
            print_target("AUC less PatchCore's", auc - peer_auc, at_least=0)
            print_target("PatchCore's CPU time over ours", sum(peer_seconds) / sum(seconds), at_least=1)
    print_target("AUC", auc, at_least=0.92)
    print_target("Hottest patch on the defect", localized_fraction, at_least=0.75)
    is_flagged = -scores < detector.offset_
    is_good = np.array([path.parent.name == "good" for path in paths])
    print(f"At 5%: {is_flagged[is_good].mean():.0%} of good, {is_flagged[~is_good].mean():.0%} of defective")


def simulate_repeat_photo(image, rng):
    """Shift each edge by up to 2% of the size, and change the exposure by up to 5%."""
    left, top, right, bottom = rng.uniform(0, 0.02, 4) * (image.size * 2)
    cropped = image.crop((left, top, image.width - right, image.height - bottom))
    return ImageEnhance.Brightness(cropped).enhance(rng.uniform(0.95, 1.05))


def read_good_photos(settings):
    with extract_tiles(settings) as directory:
        return [Image.open(path).copy() for path in sorted(directory.glob("*/good/*"))]


def measure_calibration(settings):
    """Each seed draws the training photos from the 150 good ones, and tests the 100 that it leaves."""
    photos = read_good_photos(settings)
    rng = np.random.default_rng(0)
    repeats = [[simulate_repeat_photo(photo, rng) for _ in range(2)] for photo in photos]
    # A twentieth of the patches of 50 photos, which is the fraction that 1,000 photos keep by default.
    coreset_size = 50 * (create_detector(settings).resolution // 14) ** 2 // 20

    def fit_photos(indices, **parameters):
        return create_detector(settings, **parameters).fit([photos[index] for index in indices])

    def fit_repeats(indices):
        images = [image for index in indices for image in (photos[index], *repeats[index])]
        return create_detector(settings).fit([images[index] for index in rng.permutation(len(images))])

    def fit_and_update(indices):
        detector = fit_photos(indices[:25], max_patches=coreset_size)
        return detector.partial_fit([photos[index] for index in indices[25:]])

    scenarios = {
        "20 photos": lambda indices: fit_photos(indices[:20]),
        "50 photos": fit_photos,
        "15 tiles, 3 photos of each": lambda indices: fit_repeats(indices[:15]),
        "50 photos, a coreset of 5%": lambda indices: fit_photos(indices, max_patches=coreset_size),
        "the same, in a fit and an update": fit_and_update,
    }
    print_header("training set", *(f"rejected at {rate:.0%}" for rate in REJECT_RATES))
    ratios = []
    with cache_patch_features():
        for name, fit_detector in scenarios.items():
            p_values = []
            for seed in range(settings.seeds or 20):
                order = np.random.default_rng(seed).permutation(len(photos))
                p_values.append(fit_detector(order[:50]).p_values([photos[index] for index in order[50:]]))
            rates = [np.mean(np.less(p_values, rate)) for rate in REJECT_RATES]
            print_row(name, *(f"{rate:.1%}" for rate in rates))
            ratios += list(np.divide(rates, REJECT_RATES))
    print_target("Highest ratio of false rejections to the requested rate", max(ratios), at_most=1.5)


def measure_scale(settings):
    """Fit to 1,000 variants of the good photos, and time one photo against the full coreset."""
    photos = read_good_photos(settings)
    rng = np.random.default_rng(0)
    photo_count = 60 if settings.quick else 1000
    variants = [simulate_repeat_photo(photos[index % len(photos)], rng) for index in range(photo_count)]
    start = time.perf_counter()
    detector = create_detector(settings).fit(variants)
    print(f"Fitting {photo_count:,} photos: {time.perf_counter() - start:.0f} s")
    with tempfile.TemporaryDirectory() as directory:
        inlier.save(detector, path := Path(directory, "tiles.inlier"))
        print_target("Model size (MB)", path.stat().st_size / 1e6, at_most=100)
        for size in photos[0].size, (4000, 3000):
            photos[0].convert("RGB").resize(size).save(path := Path(directory, "photo.jpg"), quality=90)
            seconds, _ = measure_time(lambda path=path: detector.inspect([path]), budget=3)
            print_target(f"Seconds for a JPEG of {size[0]} x {size[1]}", seconds, at_most=0.3)


def run(settings):
    settings.run_parts(
        {"accuracy": measure_accuracy, "calibration": measure_calibration, "scale": measure_scale}
    )
