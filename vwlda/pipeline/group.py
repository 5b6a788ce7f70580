"""The `group` command: clusters of image embeddings, written as a table and as directories of links to the images."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from vwlda.analysis.clusters import ImageClusters
from vwlda.analysis.collection import NO_INDEX, EmbeddedCollection
from vwlda.errors import VwldaError
from vwlda.images.ids import escape_file_name, make_absolute_path
from vwlda.images.sources import ImageSource
from vwlda.io.datasets.directory_scan import LINK_DIRECTORY_TYPE
from vwlda.io.formats.map_directory import MapOutputDirectory, open_map_output_directory
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.outputs import require_writable_table
from vwlda.io.formats.result_tables import get_leading_columns, write_columns
from vwlda.io.loaders.source_images import REASON_IMAGE_MISSING, SourceImageResolver
from vwlda.options.analysis import GroupOptions
from vwlda.pipeline import Summary, declare_command
from vwlda.pipeline.embedding import compute_collection_embeddings, open_embedding_cache
from vwlda.pipeline.inference import open_dataset_for_model

# The summary lists this many of the most central images of each cluster.
_MAX_LISTED_MEMBERS = 3


@declare_command(GroupOptions)
def group(options: GroupOptions) -> Summary:
    inputs = options.model, options.input, options.labels
    require_writable_table(options.output, "groups", *inputs)
    model_file = ModelFile.from_file(options.model)
    dataset = open_dataset_for_model(
        model_file, options.input, label_options=options, acquisition=options, is_strict=options.strict
    )
    image_resolver = SourceImageResolver.from_image_root(options.images, dataset.image_root, dataset.codebook)
    if options.links and not image_resolver:
        raise VwldaError(f"--links needs the images, and {options.input} records no image root. Give --images.")
    with open_embedding_cache(model_file, dataset) as (words_dataset, cache):
        collection = compute_collection_embeddings(model_file, words_dataset, cache)
    clusters = collection.find_clusters(options.groups, options.seed)
    if options.links and image_resolver:
        image_sources = _resolve_image_sources(image_resolver, collection)
        with open_map_output_directory(options.links, LINK_DIRECTORY_TYPE, image_resolver.root, *inputs) as directory:
            _create_cluster_links(directory, image_sources, clusters)
    if options.output:
        write_clusters(options.output, collection, clusters)
    return {**_summarize_clusters(collection, clusters), "skipped": dataset.skip_reasons}


def _resolve_image_sources(
    image_resolver: SourceImageResolver, collection: EmbeddedCollection
) -> dict[int, ImageSource]:
    """Return the source of each image that has words, by row. Raise if one is missing or outside the image root."""
    ids, root = collection.rows.ids, image_resolver.root
    sources = {row: ImageSource.from_id(root, ids[row]) for row in collection.nonempty_indices.tolist()}
    paths = {ids[row]: make_absolute_path(source.path) for row, source in sources.items()}
    missing_ids = [image_id for image_id, path in paths.items() if not (path.is_relative_to(root) and path.is_file())]
    image_resolver.report_image_errors(dict.fromkeys(missing_ids, REASON_IMAGE_MISSING), is_fatal=True)
    return sources


def _create_cluster_links(
    directory: MapOutputDirectory, sources: dict[int, ImageSource], clusters: ImageClusters
) -> None:
    """Link each image as `group_<cluster>/<rank>_<file name>`, so that the most central images sort first.

    Its sidecars and band files get the same prefix. A file of several images is linked once, in the cluster that has
    most of them, since a link stands for the whole file.
    """
    cluster_ids, ranks = clusters
    id_width, rank_width = len(str(cluster_ids.max())), len(str(ranks.max()))
    rows_by_path = defaultdict(list)
    for row, source in sources.items():
        rows_by_path[source.path].append(row)
    for rows in rows_by_path.values():
        row_counts = Counter(cluster_ids[rows].tolist())
        *_, row = min((-row_counts[cluster_ids[row]], ranks[row], row) for row in rows)
        prefix = f"group_{cluster_ids[row]:0{id_width}}/{ranks[row]:0{rank_width}}_"
        for path in sources[row].list_linked_files():
            directory.link_image(directory.allocate_unique_stem(prefix + escape_file_name(path.name)), path)
    directory.remove_stale_files()


def write_clusters(output: Path, collection: EmbeddedCollection, clusters: ImageClusters) -> Summary:
    """Write the groups table, with the cluster and the centrality rank of each image, and return its summary."""
    cluster_ids, ranks = (np.ma.masked_equal(values, NO_INDEX) for values in clusters)
    write_columns(output, "groups", {**get_leading_columns(collection.rows), "group": cluster_ids, "rank": ranks})
    return _summarize_clusters(collection, clusters)


def _summarize_clusters(collection: EmbeddedCollection, clusters: ImageClusters) -> Summary:
    image_ids, clustered_rows = collection.rows.ids, collection.nonempty_indices
    cluster_ids, ranks = (values[clustered_rows] for values in clusters)
    sorted_ids = image_ids[clustered_rows[np.lexsort((ranks, cluster_ids))]]
    cluster_members = np.split(sorted_ids, np.cumsum(np.bincount(cluster_ids))[:-1])
    return {
        "n_images": len(image_ids),
        "n_empty": len(image_ids) - len(clustered_rows),
        "n_groups": len(cluster_members),
        "groups": [
            {"group": cluster_id, "n_images": len(members), "typical": members[:_MAX_LISTED_MEMBERS].tolist()}
            for cluster_id, members in enumerate(cluster_members)
        ],
    }
