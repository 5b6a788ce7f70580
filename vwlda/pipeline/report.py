"""The `report` command: one HTML page with the images, parts, objects, clusters, checks and accuracy of a model."""

from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.names_file import read_legend
from vwlda.io.formats.outputs import require_writable_output
from vwlda.io.loaders.source_images import SourceImageResolver
from vwlda.options.inference import ReportOptions
from vwlda.pipeline import Summary, declare_command
from vwlda.pipeline.check import check_images
from vwlda.pipeline.inference import open_dataset_for_model
from vwlda.pipeline.score import evaluate_part_recovery
from vwlda.pipeline.words import open_as_word_table
from vwlda.report.content import write_html_report
from vwlda.report.data import ReportData


@declare_command(ReportOptions)
def write_report(options: ReportOptions) -> Summary:
    require_writable_output(options.output, "report", options.model, options.input, options.names)
    model_file = ModelFile.from_file(options.model).with_object_count(options.objects)
    # Validate --names and --images before the slow pass over the input.
    legend = read_legend(options.names, model_file.segmenter.dendrogram, model_file.model_family_id)
    SourceImageResolver.from_image_root(options.images, None, None)
    with open_as_word_table(open_dataset_for_model(model_file, options.input, acquisition=options)) as dataset:
        check_result = check_images(model_file, dataset, should_run_inference=True)
        assert check_result.inference_result
        collection = check_result.collection
        clusters = collection.find_clusters(options.groups, options.seed) if len(collection.nonempty_indices) else None
        recovery = evaluate_part_recovery(model_file.model, dataset)
        report_data = ReportData(model_file, check_result.inference_result, check_result, clusters, recovery)
        return write_html_report(options.output, report_data, dataset, legend, options.images)
