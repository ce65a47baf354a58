"""Exact 10-nearest-neighbor search (build and query), against the fastest baseline for each case.

The parts are `embeddings`, `wide`, and `euclidean` and `manhattan` on each of `gaussian`, `blobs` and `real`
rows: `--only wide`, `--only manhattan`, `--only "euclidean blobs"`.
"""

import itertools
from functools import partial
from pathlib import Path

import faiss
import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.datasets import make_blobs

import inlier
from benchmarks.harness import compute_geometric_mean, measure_time, print_header, print_row, print_target
from benchmarks.images import extract_tiles

try:
    from sklearnex.neighbors import NearestNeighbors as IntelNeighbors
except ImportError:  # available on x86 only
    IntelNeighbors = None

K = 10
FAISS_METRICS = {
    "euclidean": faiss.METRIC_L2,
    "manhattan": faiss.METRIC_L1,
    "cosine": faiss.METRIC_INNER_PRODUCT,
}
# (n_samples, n_queries, n_features)
SIZES = [
    (200_000, 20_000, 3),
    (100_000, 10_000, 8),
    (50_000, 5000, 20),
    (30_000, 3000, 100),
    (20_000, 2000, 784),
]
WIDE_SIZES = [(30_000, 3000, 128), (20_000, 2000, 384), (20_000, 2000, 768), (20_000, 2000, 1536)]
MAX_EMBEDDING_QUERIES = 16_000  # the peers take minutes on all the patches
EMBEDDING_DIRECTORY = Path(__file__).parents[1] / "build" / "embeddings"
SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def search_with_estimator(estimator, rows, queries, metric, **parameters):
    return estimator(n_neighbors=K, metric=metric, **parameters).fit(rows).kneighbors(queries)[0]


def search_with_faiss(rows, queries, metric):
    if metric == "cosine":
        rows = rows.copy()
        queries = queries.copy()
        faiss.normalize_L2(rows)
        faiss.normalize_L2(queries)
    index = faiss.IndexFlat(rows.shape[1], FAISS_METRICS[metric])
    index.add(rows)
    return index.search(queries, K)[0]


def search_with_kd_tree(rows, queries, metric):
    return KDTree(rows).query(queries, K, p=2 if metric == "euclidean" else 1, workers=-1)[0]


def iter_baselines(n_features):
    """Yield (name, search function). The k-d tree is omitted where it is slower than brute force."""
    yield "faiss", search_with_faiss
    yield "scikit-learn", partial(search_with_estimator, neighbors.NearestNeighbors, n_jobs=-1)
    if IntelNeighbors:
        yield "intelex", partial(search_with_estimator, IntelNeighbors)
    if n_features <= 20:
        yield "k-d tree", search_with_kd_tree


def time_fastest_baseline(rows, queries, metric):
    """Time each baseline on 10% of the queries, then run those within 4x of the best on all queries."""
    trial = {
        name: (measure_time(partial(baseline, rows, queries[::10], metric), max_runs=2)[0], baseline)
        for name, baseline in iter_baselines(rows.shape[1])
    }
    best = min(seconds for seconds, _ in trial.values())
    return min(
        (measure_time(partial(baseline, rows, queries, metric), 1.0)[0], name)
        for name, (seconds, baseline) in trial.items()
        if seconds < 4 * best
    )


def scale_sizes(settings, shapes):
    divisor = 20 if settings.quick else 1
    return [
        (n_samples // divisor, n_queries // divisor, n_features)
        for n_samples, n_queries, n_features in shapes
    ]


def iter_gaussian_cases(settings, shapes=SIZES):
    for n_samples, n_queries, n_features in scale_sizes(settings, shapes):
        yield (
            "gaussian",
            np.random.default_rng(0).standard_normal((n_samples + n_queries, n_features), np.float32),
            n_queries,
        )


def iter_blob_cases(settings):
    for n_samples, n_queries, n_features in scale_sizes(settings, SIZES):
        yield (
            "blobs",
            make_blobs(n_samples + n_queries, n_features, centers=20, cluster_std=2, random_state=0)[0],
            n_queries,
        )


def iter_real_cases(settings):
    for name in "shuttle", "satellite", "mnist":
        rows = np.random.default_rng(0).permutation(settings.load_dataset("oneclass", name)[0])
        yield name, rows, len(rows) // 4


def measure_speedup(name, data, n_queries, metric):
    """Return the speedup over the fastest baseline, with the first `n_queries` rows as queries."""
    rows = data[n_queries:].astype(np.float32)
    queries = data[:n_queries].astype(np.float32)
    baseline_seconds, baseline = time_fastest_baseline(rows, queries, metric)
    search = partial(search_with_estimator, inlier.NearestNeighbors, rows, queries, metric)
    distances = search()  # untimed warm-up, as the baselines had: first-touch page faults can take seconds
    seconds = measure_time(search, 1.0)[0]
    exact = cdist(queries[:20], rows, "cityblock" if metric == "manhattan" else metric)
    np.testing.assert_allclose(distances[:20], np.sort(exact)[:, :K], rtol=1e-12)
    print_row(
        name,
        f"{len(rows)} x {rows.shape[1]}",
        n_queries,
        metric,
        1000 * seconds,
        baseline,
        baseline_seconds / seconds,
    )
    return baseline_seconds / seconds


def encode_patches(settings):
    """Return the DINOv2 patches of the training and of the test photos, as `ImageDetector` extracts them."""
    with extract_tiles(settings) as directory:
        parts = [sorted(directory.glob(pattern)) for pattern in ("train/good/*", "test/*/*")]
        extractor = inlier.ImageDetector().fit(parts[0][:3]).extractor_
        return [extractor.transform(paths[:: 20 if settings.quick else 1]).values for paths in parts]


def encode_sentences(settings):
    """Return the embeddings of CLINC150's training and test sentences."""
    from sentence_transformers import SentenceTransformer

    frame = settings.load_frame("text", "clinc150")[:: 10 if settings.quick else 1]
    model = SentenceTransformer(SENTENCE_ENCODER)
    return [
        model.encode(frame["text"][frame["split"].isin(splits)].tolist(), normalize_embeddings=True)
        for splits in (["train"], ["test", "oos_test"])
    ]


def load_embeddings(settings, name, encode):
    """Return the float32 rows and queries from `encode(settings)`, cached in `EMBEDDING_DIRECTORY`."""
    path = EMBEDDING_DIRECTORY / f"{name}{'-quick' * settings.quick}.npz"
    if not path.exists():
        rows, queries = (np.asarray(part, np.float32) for part in encode(settings))
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, rows=rows, queries=queries)
    with np.load(path) as archive:
        return archive["rows"], archive["queries"]


def measure_latency(name, rows, warm_up_queries, queries):
    """Time one call on a built index, which has already answered `warm_up_queries`."""
    index = faiss.IndexFlatL2(rows.shape[1])
    index.add(rows)
    model = inlier.NearestNeighbors(K).fit(rows)
    model.kneighbors(warm_up_queries)
    default_threshold = faiss.cvar.distance_compute_blas_threshold
    baseline_seconds = np.inf
    for threshold in 1, default_threshold:  # by default, faiss does not use BLAS for a few hundred queries
        faiss.cvar.distance_compute_blas_threshold = threshold
        baseline_seconds = min(baseline_seconds, measure_time(partial(index.search, queries, K))[0])
    seconds = measure_time(partial(model.kneighbors, queries))[0]
    shape = f"{len(rows)} x {rows.shape[1]}"
    print_row(name, shape, len(queries), "euclidean", 1000 * seconds, "faiss", baseline_seconds / seconds)


def benchmark_embeddings(settings):
    print_header("rows", "shape", "queries", "metric", "ms", "fastest peer", "ratio")
    speedups = {}
    for name, encode in ("patches", encode_patches), ("sentences", encode_sentences):
        rows, queries = load_embeddings(settings, name, encode)
        queries = queries[:: -(-len(queries) // MAX_EMBEDDING_QUERIES)]
        speedups[name] = measure_speedup(name, np.vstack([queries, rows]), len(queries), "euclidean")
    patches = np.vstack(load_embeddings(settings, "patches", encode_patches))
    measure_latency("patches, built index", patches[:-4000][:50_000], patches[-4000:], patches[-256:])
    _, gaussian, _ = next(iter_gaussian_cases(settings, [(500_000, 20, 128)]))
    measure_latency("gaussian, built index", gaussian[1:], gaussian[:1], gaussian[:1])
    print()
    print_target("image patches", speedups["patches"], at_least=5)
    print_target("sentences", speedups["sentences"], at_least=2)


def run(settings):
    warm_up = np.random.default_rng(0).standard_normal((4000, 128), np.float32)
    for metric in FAISS_METRICS:  # compile
        search_with_estimator(inlier.NearestNeighbors, warm_up, warm_up[:10], metric)
    settings.run_parts({"embeddings": benchmark_embeddings})
    print_header("rows", "shape", "queries", "metric", "ms", "fastest peer", "ratio")
    ratios = {"euclidean": [], "manhattan": []}
    generators = {"gaussian": iter_gaussian_cases, "blobs": iter_blob_cases, "real": iter_real_cases}
    for metric, (name, iter_cases) in itertools.product(ratios, generators.items()):
        if settings.is_selected(f"{metric} {name}"):
            ratios[metric] += [measure_speedup(*case, metric) for case in iter_cases(settings)]
    # Independent features are the worst case: no row can be pruned, and most distances are nearly tied.
    wide = [
        measure_speedup(*case, metric)
        for case in (iter_gaussian_cases(settings, WIDE_SIZES) if settings.is_selected("wide") else ())
        for metric in ("euclidean", "cosine")
    ]
    print()
    for metric, speedups in ratios.items():
        if speedups:
            print(f"{metric}: mean {compute_geometric_mean(speedups):.3g}, least {min(speedups):.3g}")
    if all_speedups := ratios["euclidean"] + ratios["manhattan"]:
        print_target("search, mean", compute_geometric_mean(all_speedups), at_least=7)
        print_target("search, least", min(all_speedups), at_least=1.5)
    if wide:
        print_target("wide rows, mean", compute_geometric_mean(wide), at_least=4)
        print_target("wide rows, least", min(wide), at_least=3)
