"""The `similar` command: the nearest neighbors of one image or of every image, or a ranking by one part's proportion.

Neighbors maximize the dot product of unit vectors, which are derived from image embeddings or from part proportions.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vwlda.analysis.neighbors import Neighbors, build_knn_graph, exclude_neighbors, find_nearest_neighbors, select_top_k
from vwlda.core.batch import ImageTable
from vwlda.core.session import get_device, get_executor
from vwlda.errors import SettingError, VwldaError
from vwlda.images.ids import escape_file_name, make_absolute_path
from vwlda.io.formats.file_types import detect_file_type
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.outputs import require_writable_table
from vwlda.io.formats.result_tables import write_columns
from vwlda.io.loaders.chunks import MemoryChunk, encode_batch
from vwlda.io.loaders.extractor import DecodedBatch
from vwlda.io.loaders.in_memory import ImageLike, map_decoded_batches, to_image_list
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.options.analysis import SimilarOptions
from vwlda.options.declaration import require_range
from vwlda.pipeline import Summary, declare_command
from vwlda.pipeline.embedding import compute_collection_embeddings, open_embedding_cache
from vwlda.pipeline.inference import open_dataset_for_model, run_inference

# The maximum number of rows in a table of neighbors.
_MAX_MATCHES = 100_000_000
_IN_MEMORY_QUERY_NAME = "<image>"


@declare_command(SimilarOptions)
def similar(options: SimilarOptions) -> Summary:
    inputs = options.model, options.input, options.among, options.labels
    require_writable_table(options.output, "neighbours", *inputs)
    model_file = ModelFile.from_file(options.model)
    require_range("--part", options.part, 0, model_file.model.n_parts - 1)
    open_input = partial(open_dataset_for_model, model_file, acquisition=options, is_strict=options.strict)
    dataset = open_input(options.input, label_options=options)
    database = open_input(options.among) if options.among else dataset
    if options.part is None:
        summary = _search_similar_images(options, model_file, dataset, database)
    else:
        summary = _rank_by_part_proportion(model_file, dataset, options.part, options.top)
    query_name = None if options.to is None else _format_query_name(options.to)
    return {**summary, "to": query_name, "part": options.part, "skipped": dataset.skip_reasons | database.skip_reasons}


def _format_query_name(query: ImageLike) -> str:
    return escape_file_name(query) if isinstance(query, str) else _IN_MEMORY_QUERY_NAME


def _rank_by_part_proportion(model_file: ModelFile, dataset: WordDataset, part: int, top_k: int) -> Summary:
    result = run_inference(model_file, dataset, should_classify=False).aggregate_by_image()
    nonempty_indices, proportions = np.flatnonzero(result.token_counts), result.proportions[:, part]
    top_rows = nonempty_indices[select_top_k(proportions[nonempty_indices], top_k)]
    return {"matches": _format_matches(result.rows, top_rows, proportions[top_rows]), "n_images": len(nonempty_indices)}


class _SearchVectors(NamedTuple):
    rows: ImageTable
    nonempty_indices: np.ndarray  # The rows that have words.
    vectors: np.ndarray  # One unit vector for each of `nonempty_indices`.


# Maps the images of a data set into the vector space of the search index.
_QueryEncoder = Callable[[WordDataset], _SearchVectors]


def _search_similar_images(
    options: SimilarOptions, model_file: ModelFile, dataset: WordDataset, database: WordDataset
) -> Summary:
    """Search `database` for the image `options.to`, or else for every image of `dataset`."""
    if options.by == "parts":
        encode_queries: _QueryEncoder = partial(_encode_proportions, model_file)
        index = encode_queries(database)
    else:
        index, encode_queries = _build_embedding_index(model_file, database, dataset)
    is_self_search = dataset is database
    queries = index if is_self_search else encode_queries(dataset)
    n_images = len(index.nonempty_indices)
    if options.to is not None:
        query_id, vector = _resolve_query(options, model_file, dataset, queries, encode_queries)
        query_names = np.array([query_id or _format_query_name(options.to)], object)
        # The query is not its own match, but a duplicate of it with another id is.
        is_query = (index.rows.ids[index.nonempty_indices] == query_id) & is_self_search
        n_images -= int(is_query.sum())
        neighbors = find_nearest_neighbors(vector[None], index.vectors, options.top + 1)
        neighbors = exclude_neighbors(neighbors, is_query[neighbors.indices], min(options.top, n_images))
    else:
        query_names = queries.rows.ids[queries.nonempty_indices]
        if len(query_names) * min(options.top, n_images) > _MAX_MATCHES:
            raise SettingError(f"--top {options.top:,} would list over {_MAX_MATCHES:,} matches. Lower it.")
        if is_self_search:
            neighbors = build_knn_graph(index.vectors, options.top, get_executor())
        else:
            neighbors = find_nearest_neighbors(queries.vectors, index.vectors, options.top, get_executor())
    neighbors = Neighbors(index.nonempty_indices[neighbors.indices], np.minimum(neighbors.scores, 1))
    if options.output:
        _write_neighbor_table(options.output, query_names, index.rows, neighbors)
    matches = _format_matches(index.rows, neighbors.indices[0], neighbors.scores[0]) if options.to is not None else []
    return {"matches": matches, "n_images": n_images, "n_queries": len(query_names)}


def _encode_proportions(model_file: ModelFile, dataset: WordDataset) -> _SearchVectors:
    """Return the square roots of the part proportions, whose dot product is the Bhattacharyya coefficient."""
    result = run_inference(model_file, dataset, should_classify=False).aggregate_by_image()
    nonempty_indices = np.flatnonzero(result.token_counts)
    return _SearchVectors(result.rows, nonempty_indices, np.sqrt(result.proportions[nonempty_indices]))


def _build_embedding_index(
    model_file: ModelFile, database: WordDataset, query_dataset: WordDataset
) -> tuple[_SearchVectors, _QueryEncoder]:
    """Return the similarity vectors of `database`, and the function that maps queries into the same space."""
    with open_embedding_cache(model_file, database, query_dataset) as (database, cache):
        collection = compute_collection_embeddings(model_file, database, cache)
    similarity = collection.similarity

    def encode_queries(dataset: WordDataset) -> _SearchVectors:
        queries = compute_collection_embeddings(model_file, dataset, cache)
        vectors = similarity.compute_query_vectors(queries.embeddings[queries.nonempty_indices], get_executor())
        return _SearchVectors(queries.rows, queries.nonempty_indices, vectors)

    return _SearchVectors(collection.rows, collection.nonempty_indices, similarity.similarity_vectors), encode_queries


def _resolve_query(
    options: SimilarOptions,
    model_file: ModelFile,
    dataset: WordDataset,
    images: _SearchVectors,
    encode_queries: _QueryEncoder,
) -> tuple[str | None, np.ndarray]:
    """Return the id of `options.to` in `dataset` (None if it is not there) and its vector.

    The query is an image id, the path of an image file or an in-memory image. `images` are the vectors of `dataset`.
    """
    if not isinstance(query := options.to, str):
        return None, _get_query_vector(query, encode_queries(_open_in_memory_query(options, model_file, dataset)), 0)
    literal_ids, relative_ids = [query, escape_file_name(query)], []
    is_file = os.path.isfile(query)  # noqa: PTH113 (Path.is_file raises for a name that is too long)
    if is_file and dataset.image_root:
        path, root = make_absolute_path(Path(query)), make_absolute_path(dataset.image_root)
        if path.is_relative_to(root):
            relative_ids.append(escape_file_name(path.relative_to(root).as_posix()))
    query_id = next((image_id for image_id in literal_ids + relative_ids if image_id in images.rows.ids), None)
    if query_id in literal_ids:
        row = int((images.rows.ids == query_id).argmax())
    elif not is_file:
        example = images.rows.ids[0]
        raise VwldaError(f"{query!r} is neither an image file nor an id in {dataset.path}, such as {example!r}.")
    elif detect_file_type(Path(query)) != "images":
        raise VwldaError(f"{Path(query)} is not an image. Give --to an image file, or an id in {dataset.path}.")
    else:
        images, row = encode_queries(open_dataset_for_model(model_file, Path(query), acquisition=options)), 0
    return query_id, _get_query_vector(query, images, row)


def _get_query_vector(query: ImageLike, images: _SearchVectors, row: int) -> np.ndarray:
    if row not in images.nonempty_indices:
        name = _format_query_name(query)
        raise VwldaError(f"{name!r} has no words (it may be blank), so it cannot be compared. Give another --to.")
    return images.vectors[np.searchsorted(images.nonempty_indices, row)]


def _open_in_memory_query(options: SimilarOptions, model_file: ModelFile, dataset: WordDataset) -> WordDataset:
    """Encode the image `options.to` in the vocabulary of `dataset`. A large image has a row per window."""
    if model_file.codebook is None:
        raise VwldaError(f"The model has no codebook, so it cannot read images. Give --to an id in {dataset.path}.")
    codebook = model_file.codebook.codebook
    settings = codebook.settings.apply_input_options(options)
    if len(images := to_image_list(options.to, settings)) > 1:
        raise SettingError(f"--to is a stack of {len(images):,} images; give one image.")

    def encode_chunk(decoded: DecodedBatch) -> MemoryChunk:
        return MemoryChunk(encode_batch(decoded.to_image_table(), decoded.image_features, codebook, decoded.thumbnails))

    n_threads = get_executor().local_executor.n_workers
    chunks = list(map_decoded_batches(encode_chunk, images, settings, get_device(), n_threads))
    chunk_sizes = [len(chunk.batch) for chunk in chunks]
    return WordDataset(dataset.path, chunks, chunk_sizes, codebook.n_words, model_file.codebook)


def _write_neighbor_table(output: Path, query_names: np.ndarray, rows: ImageTable, neighbors: Neighbors) -> None:
    n_neighbors = neighbors.indices.shape[1]
    columns = {
        "image": np.repeat(query_names, n_neighbors),
        "rank": np.tile(np.arange(1, n_neighbors + 1), len(query_names)),
        "match": rows.ids[neighbors.indices.ravel()],
        "score": neighbors.scores.ravel(),
    }
    write_columns(output, "neighbours", columns)


def _format_matches(rows: ImageTable, row_indices: np.ndarray, scores: np.ndarray) -> list[Summary]:
    matches = zip(row_indices, scores.tolist(), strict=True)
    return [{"image": rows.ids[row], "label": rows.labels[row], "score": score} for row, score in matches]
