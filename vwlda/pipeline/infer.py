"""The `infer` command: part proportions, token assignments, maps and areas, from one pass over the input."""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from vwlda.analysis.inference import InferenceResult
from vwlda.core.batch import WordBatch
from vwlda.io.formats import fingerprints
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.names_file import read_legend
from vwlda.io.formats.outputs import require_writable_output, require_writable_table
from vwlda.io.formats.result_tables import get_leading_columns, write_columns
from vwlda.io.loaders.chunks import ALL_COLUMNS
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.options.inference import InferOptions
from vwlda.pipeline import Summary, declare_command
from vwlda.pipeline.inference import get_inference_columns, open_dataset_for_model, run_batch_inference
from vwlda.pipeline.part_maps import open_part_map_writer
from vwlda.segmentation.label_map import ImageSegmentation
from vwlda.segmentation.legend import Legend


@declare_command(InferOptions)
def infer(options: InferOptions) -> Summary:
    inputs = options.model, options.input, options.names
    require_writable_table(options.output, "parts", *inputs)
    require_writable_table(options.areas, "areas", *inputs, options.output)
    require_writable_output(options.tokens, "words", *inputs, options.output, options.areas)
    model_file = ModelFile.from_file(options.model).with_object_count(options.objects)
    segmenter = model_file.segmenter
    legend = read_legend(options.names, segmenter.dendrogram, model_file.model_family_id)
    dataset = open_dataset_for_model(model_file, options.input, acquisition=options, is_strict=options.strict)
    needs_maps = bool(options.maps or options.areas)
    if options.tokens:
        columns = ALL_COLUMNS
    else:
        columns = frozenset({"positions", "thumbnails"}) if needs_maps else get_inference_columns(model_file)
    shared_args = model_file, needs_maps, bool(options.tokens)
    batch_results = []
    map_context = open_part_map_writer(dataset, segmenter, legend, options.maps, options.images)
    with map_context if needs_maps else nullcontext() as map_writer:

        def iter_batches() -> Iterator[WordBatch]:
            for batch_result, batch, segmentations in dataset.map_batches(
                _infer_batch, *shared_args, progress_label="Inferring parts", columns=columns
            ):
                batch_results.append(batch_result)
                if map_writer:
                    map_writer.add_batch(batch, segmentations)
                yield batch

        if options.tokens:
            has_objects = segmenter.has_learned_objects or bool(options.objects)
            _write_token_assignments(options, dataset, iter_batches(), legend, has_objects)
        else:
            deque(iter_batches(), maxlen=0)
    result = InferenceResult.from_chunks(batch_results).aggregate_by_image()
    if options.output:
        write_part_proportions(options.output, result, legend)
    if options.areas and map_writer:
        write_columns(options.areas, "areas", get_leading_columns(result.rows) | map_writer.compute_area_columns())
    return {
        "n_images": len(result.rows),
        "n_parts": legend.parts.n_labels,
        "n_objects": legend.objects.n_labels,
        "n_empty": int((result.token_counts == 0).sum()),
        "maps": map_writer.get_summary() if map_writer else None,
        "skipped": dataset.skip_reasons,
    }


def _infer_batch(
    batch: WordBatch, model_file: ModelFile, needs_maps: bool, needs_tokens: bool
) -> tuple[InferenceResult, WordBatch, list[ImageSegmentation | None]]:
    """Return the inference result, `batch` (with token assignments if `needs_tokens`) and the row segmentations."""
    result = run_batch_inference(batch, model_file, should_classify=False)
    # A large raster is segmented later, in tiles that cross the boundaries of its windows.
    should_segment = needs_maps and not batch.rows.is_window.all()
    segmentations = model_file.segmenter.segment_images(batch.corpus, result.proportions) if should_segment else []
    if needs_tokens:
        assigned_corpus = model_file.segmenter.assign_tokens(batch.corpus, segmentations)
        batch = replace(batch, tokens=replace(assigned_corpus, positions=batch.tokens.positions))
    return result, batch, segmentations


def _write_token_assignments(
    options: InferOptions, dataset: WordDataset, batches: Iterator[WordBatch], legend: Legend, has_objects: bool
) -> None:
    """Write `batches` to the word table `options.tokens`, with each token's part and, if `has_objects`, its object.

    Labels that have the same name in `legend` are merged.
    """
    from vwlda.io.formats.word_table import to_arrow_table
    from vwlda.pipeline.words import write_dataset_table

    assert options.tokens

    def merge_labels(batch: WordBatch) -> WordBatch:
        parts = legend.parts.canonical_ids[batch.tokens.parts]
        objects = legend.objects.canonical_ids[batch.tokens.objects] if has_objects else None
        return replace(batch, tokens=replace(batch.tokens, parts=parts, objects=objects))

    names = {label_set.level: dict(label_set.names) for label_set in (legend.objects, legend.parts)}
    tables = (to_arrow_table(merge_labels(batch)) for batch in batches)
    write_dataset_table(options.tokens, dataset, tables, made_from=fingerprints.hash_files(options.model), names=names)


def write_part_proportions(output: Path, result: InferenceResult, legend: Legend) -> None:
    """Write the parts table, which has the part proportions of each image."""
    proportion_columns = legend.build_proportion_columns(legend.parts, result.proportions)
    write_columns(output, "parts", get_leading_columns(result.rows) | proportion_columns)
