"""Placing the applications, and the user's kernels, in one space: after Che et al. (2010)."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from hetsched import Runtime, UsageError, analyze, explain
from hetsched.history.summary import open_history
from hetsched.home import Home
from hetsched.kernel.character import features_of, totals_of
from hetsched.suite.cases import Case
from hetsched.suite.watching import Launch, Watcher

EXPLAINED_VARIANCE = 0.9
MAX_OWN_KERNELS = 100
_Features = dict[str, float]


@dataclass(frozen=True)
class Point:
    name: str
    features: _Features
    scores: list[float]
    cluster: int
    nearest: str
    """The nearest application, other than itself."""
    distance: float


@dataclass(frozen=True)
class Characterisation:
    applications: list[Point]
    own_kernels: list[Point]
    variance: list[float]
    """The share that each kept component explains."""
    loadings: dict[str, list[float]]
    linkage: list[list[float]]
    """In SciPy's form."""
    representatives: list[str]
    """One for each cluster, in their order."""


def application_features(rt: Runtime, case: Case) -> _Features:
    """Some of each kernel's launches are counted, on their real data, and stand for those after."""
    sums: defaultdict[str, float] = defaultdict(float)
    latest: dict[str, tuple[int, _Features]] = {}

    def count(launch: Launch) -> None:
        number, totals = latest.get(launch.kernel, (0, {}))
        if number < 2 or not number % 2 ** (number.bit_length() - 2):
            names = [
                param.name for param in analyze(launch.source, launch.options)[launch.kernel].params
            ]
            args = dict(zip(names, launch.args, strict=True))
            sizes = (launch.global_size, launch.local_size)
            # The counts are the same for any device.
            totals = totals_of(
                explain(launch.source, launch.kernel, *sizes, args, "h100", launch.options).counts
            )
        latest[launch.kernel] = (number + 1, totals)
        for name, value in totals.items():
            sums[name] += value

    case.run(watcher := Watcher(rt, count))
    return features_of(sums, watcher.copied_bytes)


def recorded_features(home: Home = None) -> dict[str, _Features]:
    """The latest kernels in the history. Their arrays count as copied once."""
    sketched = open_history(home).latest_sketches(MAX_OWN_KERNELS)
    names = [s.work.name for s in sketched]
    return {
        s.work.name + f" ({s.work.kernel[:6]})" * (names.count(s.work.name) > 1): features_of(
            s.sketch.totals, s.work.nbytes
        )
        for s in sketched
    }


def characterise(
    applications: dict[str, _Features], own: dict[str, _Features], clusters: int
) -> Characterisation:
    from scipy.cluster.hierarchy import cut_tree, linkage
    from scipy.spatial.distance import cdist
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import StandardScaler

    names = list(applications)
    if len(names) < max(clusters, 3):
        raise UsageError(f"{clusters} clusters need at least {max(clusters, 3)} applications.")
    varying = [
        f
        for f in applications[names[0]]
        if np.ptp([row[f] for row in applications.values()]) > 1e-9
    ]
    every = [*applications.items(), *own.items()]
    matrix = np.array([[features[f] for f in varying] for _, features in every])
    standard = StandardScaler().fit(matrix[: len(names)]).transform(matrix)
    # scikit-learn fixes each component's sign, which makes the output repeatable.
    pca = PCA(svd_solver="full").fit(standard[: len(names)])
    kept = max(
        int(np.searchsorted(np.cumsum(pca.explained_variance_ratio_), EXPLAINED_VARIANCE)) + 1, 2
    )
    scores = pca.transform(standard)[:, :kept]
    tree = linkage(scores[: len(names)], "average")
    labels = cut_tree(tree, clusters)[:, 0]
    centres = [scores[: len(names)][labels == c].mean(axis=0) for c in range(clusters)]
    # Rounded, since the two members of a pair are equally near its centre.
    spread = cdist(centres, scores[: len(names)]).round(9)
    representatives = [
        names[int(np.where(labels == c, spread[c], np.inf).argmin())] for c in range(clusters)
    ]
    distances = cdist(scores, scores[: len(names)])
    np.fill_diagonal(distances[: len(names)], np.inf)
    points = []
    for i, ((name, features), row) in enumerate(zip(every, distances, strict=True)):
        near = int(row.argmin())
        cluster = int(labels[i if i < len(names) else near])
        points.append(
            Point(name, features, scores[i].tolist(), cluster, names[near], float(row[near]))
        )
    loadings = dict(zip(varying, pca.components_[:kept].T.tolist(), strict=True))
    variance = pca.explained_variance_ratio_[:kept].tolist()
    return Characterisation(
        points[: len(names)],
        points[len(names) :],
        variance,
        loadings,
        tree.tolist(),
        representatives,
    )
