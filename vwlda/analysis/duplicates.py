"""Detection of near-duplicates: recompressed, resized, cropped, padded, brightened, mirrored or rotated copies.

`signatures` proposes a ranked list of candidates for each thumbnail, and `alignment` compares each pair. A pair matches
if it is close overall, and has no local difference such as an object in front of a fixed camera.

No single threshold suits every data set: two bottles on a production line are more similar than a photograph and its
crop. Unless a pair is nearly identical, it must therefore also pass a ratio test: its distance must be far below each
image's *background distance*, which is measured to candidates at the end of that image's list.

Matching is not transitive: a time-lapse sequence is a chain of matches. Each set therefore has a leader, which all its
members resemble.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xxhash

from vwlda.analysis.alignment import PairComparison, compare_thumbnails
from vwlda.analysis.neighbors import exclude_neighbors, find_nearest_neighbors
from vwlda.analysis.signatures import THUMBNAIL_BATCH_SIZE, ThumbnailStack, append_unpadded_copies, compute_signatures
from vwlda.core.parallel import SERIAL_EXECUTOR, Executor, split_range

MAX_DUPLICATE_DISTANCE = 0.13  # 1 - NCC
MAX_DUPLICATE_DISTANCE_RATIO = 0.2  # relative to the background distance
# A pair below any of these bounds skips the ratio test, because copies of one image can fill the whole candidate list.
CERTAIN_DUPLICATE_DISTANCE = 0.018
CERTAIN_LOCAL_DIFFERENCE = 0.25
CERTAIN_DIFFERENCE_PRODUCT = 0.008  # of the distance and the local difference
# Between a member and its leader, the bounds are this much wider, because both can be edited copies of a third image.
_LEADER_TOLERANCE_FACTOR = 1.5
_N_DUPLICATE_CANDIDATES = 40
# The first few candidates of an image are verified. Later ones are verified only while its cluster keeps growing.
_N_INITIAL_CANDIDATES = 4
_MAX_VERIFIED_CANDIDATES = 13
# An initial candidate is verified only if its signature distance, relative to that of the last candidate, is below
# this ratio or is among the _MIN_VERIFIED_PAIRS smallest in the data set.
_MAX_SIGNATURE_DISTANCE_RATIO = 0.58
_MIN_VERIFIED_PAIRS = 500
_N_ROTATED_PROBES = 2  # A rotated query needs only its nearest neighbor, which is in one of the nearest IVF lists.


def find_near_duplicates(thumbnails: Iterable[np.ndarray], executor: Executor = SERIAL_EXECUTOR) -> np.ndarray:
    """Return, for each uint8 (64, 64, n_bands) thumbnail, the lowest index among itself and its near-duplicates."""
    stack = ThumbnailStack.from_thumbnails(thumbnails)
    if not len(stack.gray):
        return np.empty(0, np.intp)
    # Sorting by hash removes exact duplicates, and makes the result independent of the order of the images.
    hashes = np.array(
        [xxhash.xxh3_64_intdigest(gray.tobytes() + chroma.tobytes()) for gray, chroma in zip(*stack, strict=True)],
        np.uint64,
    )
    _, unique_indices, image_to_unique = np.unique(hashes, return_index=True, return_inverse=True)
    stack = stack.select_images(unique_indices)
    # A padded image is searched both with and without its border, which may be a real part of the image.
    stack, padded_indices = append_unpadded_copies(stack)
    leaders = _find_leaders(stack, executor.local_executor)
    clusters = _merge_connected_components(leaders, padded_indices, np.arange(len(unique_indices), len(leaders)))
    return find_first_occurrences(clusters[image_to_unique])


def find_first_occurrences(keys: np.ndarray) -> np.ndarray:
    """Return, for each of `keys`, the index at which its value first occurs."""
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[inverse]


def _find_leaders(thumbnails: ThumbnailStack, executor: Executor) -> np.ndarray:
    """Return, for each thumbnail, the index of the leader of its set."""
    if len(thumbnails.gray) < 2:
        return np.arange(len(thumbnails.gray))
    matcher = _Matcher(*thumbnails, executor)
    leaders = matcher.assign_leaders(matcher.find_matches())
    if np.bincount(leaders).max() <= _MAX_VERIFIED_CANDIDATES:
        return leaders
    # A large set fills the candidate lists, which hides its other members. The search is repeated on the leaders.
    unique_leaders, inverse = np.unique(leaders, return_inverse=True)
    return unique_leaders[_find_leaders(thumbnails.select_images(unique_leaders), executor)][inverse]


@dataclass(frozen=True)
class _Matcher:
    """Compares two or more thumbnails, given as the fields of a `ThumbnailStack`.

    A *candidate* of a query is an image index plus len(thumbnails) times a transform, 2 n_turns + is_mirrored: the
    query is rotated by n_turns times 90 degrees, and the candidate image is mirrored.
    """

    thumbnails: np.ndarray
    chroma: np.ndarray
    executor: Executor

    def find_matches(self) -> list[tuple[int, int]]:
        """Return pairs of near-duplicates: enough to connect each set, but not all."""
        n_images = len(self.thumbnails)
        clusters = images = np.arange(n_images)
        candidates, signature_ratios, background_candidates = self._find_candidates()
        smallest_ratios = np.sort(signature_ratios[:, :_N_INITIAL_CANDIDATES], axis=None)[:_MIN_VERIFIED_PAIRS]
        max_ratio = max(_MAX_SIGNATURE_DISTANCE_RATIO, smallest_ratios[-1])
        # An image's threshold is NaN until it is needed. With only two images there is no background.
        thresholds = np.full(n_images, np.nan if n_images > 2 else MAX_DUPLICATE_DISTANCE)
        matches: list[tuple[int, int]] = []
        for rank in range(min(_MAX_VERIFIED_CANDIDATES, candidates.shape[1])):
            partners = candidates[:, rank] % n_images
            is_growing = np.bincount(clusters)[clusters] > max(rank, 1)
            should_verify = (signature_ratios[:, rank] <= max_ratio) & (rank < _N_INITIAL_CANDIDATES) | is_growing
            # Two images that propose each other with the same transform are compared once, from the lower index.
            is_mutual = candidates[partners, rank] - images == candidates[:, rank] - partners
            is_redundant = (partners < images) & is_mutual & should_verify[partners]
            queries = np.flatnonzero(should_verify & ~is_redundant & (clusters != clusters[partners]))
            distances, local_differences = self._compare_symmetrically(queries, candidates[queries, rank])
            is_close = (distances < MAX_DUPLICATE_DISTANCE) & (local_differences < 1)
            is_certain = (distances < CERTAIN_DUPLICATE_DISTANCE) | (local_differences < CERTAIN_LOCAL_DIFFERENCE)
            is_certain |= distances * local_differences < CERTAIN_DIFFERENCE_PRODUCT

            uncertain = queries[is_close & ~is_certain]
            pending = np.union1d(uncertain, partners[uncertain])
            pending = pending[np.isnan(thresholds[pending])]
            background = [self._compare_pairs(pending, column[pending]).distances for column in background_candidates]
            thresholds[pending] = MAX_DUPLICATE_DISTANCE_RATIO * np.min(background, axis=0)
            passes_ratio_test = distances < np.minimum(thresholds[queries], thresholds[partners[queries]])
            matched = queries[is_close & (is_certain | passes_ratio_test)]
            clusters = _merge_connected_components(clusters, matched, partners[matched])
            matches += zip(matched.tolist(), partners[matched].tolist(), strict=True)
        return matches

    def assign_leaders(self, matches: list[tuple[int, int]]) -> np.ndarray:
        """Return each image's leader. A set grows from its leader along `matches`, while the images resemble it."""
        neighbors = defaultdict(set)
        for first, second in matches:
            neighbors[first].add(second)
            neighbors[second].add(first)
        leaders, unassigned = np.arange(len(self.thumbnails)), set(neighbors)
        for leader in sorted(neighbors, key=lambda image: (-len(neighbors[image]), image)):
            if leader not in unassigned:
                continue
            added = sorted(neighbors[leader] & unassigned | {leader})
            while added:
                leaders[added] = leader
                unassigned.difference_update(added)
                frontier = sorted(set().union(*(neighbors[image] for image in added)) & unassigned)
                added = self._select_similar_images(leader, np.array(frontier)).tolist() if frontier else []
        return leaders

    def _select_similar_images(self, leader: int, images: np.ndarray) -> np.ndarray:
        """Return those of `images` that resemble `leader` under one of the eight transforms."""
        candidates = (images + len(self.thumbnails) * np.arange(8)[:, None]).ravel()
        distances, local_differences = self._compare_pairs(np.full(len(candidates), leader), candidates)
        differences = np.maximum(distances / MAX_DUPLICATE_DISTANCE, local_differences).reshape(8, -1)
        return images[differences.min(axis=0) < _LEADER_TOLERANCE_FACTOR]

    def _find_candidates(self) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """Return the ranked candidates of each image, their signature ratios, and its two background candidates."""
        (rotated, mirrored), n_images = compute_signatures(self.thumbnails, self.executor), len(self.thumbnails)
        images, database = np.arange(n_images), np.concatenate([rotated[0], mirrored])

        def search_database(queries: np.ndarray, k: int, **options: int) -> tuple[np.ndarray, np.ndarray]:
            neighbors = find_nearest_neighbors(queries, database, k + 2, self.executor, **options)
            is_self = (neighbors.indices - np.arange(len(queries))[:, None]) % n_images == 0
            return exclude_neighbors(neighbors, is_self, neighbors.indices.shape[1] - 2)

        candidates, scores = search_database(rotated[0], _N_DUPLICATE_CANDIDATES)
        last_unmirrored = (np.arange(candidates.shape[1]) * (candidates < n_images)).argmax(axis=1)
        background_candidates = candidates[:, -2], candidates[images, last_unmirrored]
        background_distances = np.maximum(1 - scores[:, -1:], 1e-6)
        rotated_candidates, rotated_scores = search_database(np.concatenate(rotated[1:]), 1, n_probes=_N_ROTATED_PROBES)
        n_turns = 1 + rotated_scores.reshape(3, -1).argmax(axis=0)
        best_rows = (n_turns - 1) * n_images + images
        # The best rotated candidate is one of the initial candidates, unless two others are better.
        rotated_scores = np.where(rotated_scores[best_rows, 0] > scores[:, 1], rotated_scores[best_rows, 0], -np.inf)
        rank = min(_N_INITIAL_CANDIDATES - 1, candidates.shape[1])
        candidates = np.insert(candidates, rank, rotated_candidates[best_rows, 0] + 2 * n_images * n_turns, axis=1)
        signature_ratios = (1 - np.insert(scores, rank, rotated_scores, axis=1)) / background_distances
        return candidates, signature_ratios, background_candidates

    def _compare_symmetrically(self, queries: np.ndarray, candidates: np.ndarray) -> PairComparison:
        """Compare borderline pairs in both directions, because warping blurs one image, and return the minima."""
        results = np.array(self._compare_pairs(queries, candidates))
        pairs = np.flatnonzero((results[0] >= CERTAIN_DUPLICATE_DISTANCE) & (results[0] < MAX_DUPLICATE_DISTANCE))
        reversed_results = self._compare_pairs(queries[pairs], candidates[pairs], is_reversed=True)
        results[:, pairs] = np.minimum(results[:, pairs], reversed_results)
        return PairComparison(*results)

    def _compare_pairs(self, queries: np.ndarray, candidates: np.ndarray, is_reversed: bool = False) -> PairComparison:
        """Compare image `queries[i]` with `candidates[i]`, by warping the latter or, if `is_reversed`, the former."""

        def select_oriented_pairs(images: np.ndarray, batch: slice) -> tuple[np.ndarray, np.ndarray]:
            transforms, partners = np.divmod(candidates[batch], len(images))
            first, second = images[queries[batch]], images[partners]
            for n_turns in range(1, 4):
                first[transforms // 2 == n_turns] = np.rot90(first[transforms // 2 == n_turns], n_turns, axes=(1, 2))
            second[transforms % 2 == 1] = second[transforms % 2 == 1, :, ::-1]
            return (second, first) if is_reversed else (first, second)

        def compare_batch(batch: slice) -> np.ndarray:
            first, second = select_oriented_pairs(self.thumbnails, batch)
            return np.array(compare_thumbnails(first, second, select_oriented_pairs(self.chroma, batch)))

        results = self.executor.map_tasks(compare_batch, split_range(len(queries), THUMBNAIL_BATCH_SIZE))
        return PairComparison(*np.hstack([np.empty((2, 0), np.float32), *results]))


def _merge_connected_components(clusters: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Merge the clusters of each pair (first[i], second[i]). A cluster's id is the index of one of its members."""
    from scipy.sparse import coo_array, csgraph  # Most commands that import this module never search for duplicates.

    edges = np.append(np.arange(len(clusters)), first), np.append(clusters, second)
    graph = coo_array((np.ones(len(edges[0]), bool), edges), (len(clusters), len(clusters)))
    return find_first_occurrences(csgraph.connected_components(graph, directed=False)[1])
