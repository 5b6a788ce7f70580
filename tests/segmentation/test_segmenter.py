"""End-to-end segmentation: consistency of maps, areas and names, and accuracy on synthetic images."""

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import vwlda
from benchmarks.maps import compute_segmentation_metrics
from tests.support import read_csv, read_numeric_columns
from vwlda.errors import VwldaError
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.loaders.chunks import ImageChunk


def read_map(output_directory, image_id, level):
    return np.asarray(Image.open(output_directory / "maps" / f"{image_id}.{level}.png"))


def read_part_areas(output_directory):
    return read_numeric_columns(output_directory / "areas.csv", "part_")


@pytest.fixture(scope="module")
def run_infer(finished_run, scenes, tmp_path_factory):
    """A function that writes every output of `infer` to a new directory, and returns that directory."""

    def write_outputs(model_path=finished_run / "model.npz", input_path=scenes / "coast", **options):
        directory = tmp_path_factory.mktemp("infer")
        outputs = {"areas": directory / "areas.csv", "tokens": directory / "tokens.parquet", "maps": directory / "maps"}
        vwlda.infer(model_path, input_path, directory / "parts.csv", **outputs, **options)
        return directory

    return write_outputs


@pytest.fixture(scope="module")
def default_outputs(run_infer):
    return run_infer()


@pytest.fixture(scope="module")
def fit_model(finished_run, tmp_path_factory):
    """A function that returns the path of a model of the words of `finished_run`. It fits once per set of options."""
    model_paths = {}

    def get_model_path(**options):
        key = frozenset(options.items())
        if key not in model_paths:
            model_path = tmp_path_factory.mktemp("model") / "model.npz"
            vwlda.fit(finished_run / "words.parquet", model_path, **options)
            model_paths[key] = model_path
        return model_paths[key]

    return get_model_path


@pytest.fixture(scope="module")
def composite_images(scenes, tmp_path_factory):
    """A directory of images that are coast on the left and forest on the right, in various proportions."""
    directory = tmp_path_factory.mktemp("composites")
    for index in range(6):
        left, right = (np.asarray(Image.open(scenes / f"{name}/{name}_00{index}.jpg")) for name in ("coast", "forest"))
        seam = 60 + 15 * index
        Image.fromarray(np.hstack([left[:, :seam], right[:, seam:]])).save(directory / f"{index}.png")
    return directory


def test_areas_match_maps_and_objects_are_unions_of_parts(default_outputs, finished_run):
    dendrogram = ModelFile.from_file(finished_run / "model.npz").dendrogram
    rows = read_csv(default_outputs / "areas.csv")
    assert len(rows) == 15
    for row in rows:
        parts, objects = (read_map(default_outputs, row["image"], level) for level in ("parts", "objects"))
        assert np.array_equal(objects, dendrogram.part_to_object[parts])
        expected = {f"object_{index}": np.mean(objects == index) for index in range(dendrogram.n_objects)}
        expected |= {f"part_{index}": np.mean(parts == index) for index in range(8)}
        assert list(row) == ["image", "split", "label", *expected]
        assert {column: float(row[column]) for column in expected} == pytest.approx(expected, abs=1e-6)


def test_cut_at_inference_equals_cut_at_fit(run_infer, fit_model, default_outputs):
    recut_outputs = run_infer(objects=2)
    refit_outputs = run_infer(fit_model(parts=8, objects=2))
    recut_table = (recut_outputs / "areas.csv").read_text()
    assert recut_table == (refit_outputs / "areas.csv").read_text()
    assert recut_table != (default_outputs / "areas.csv").read_text()
    assert np.array_equal(read_part_areas(recut_outputs), read_part_areas(default_outputs))


def test_more_objects_than_parts_are_rejected(run_infer, fit_model):
    with pytest.raises(VwldaError, match="--objects is 9, but there are 8 parts"):
        run_infer(objects=9)
    with pytest.raises(VwldaError, match="--objects is 9, but there are 8 parts"):
        fit_model(parts=8, objects=9)


def test_features_are_extracted_once_for_all_outputs(run_infer, composite_images, monkeypatch):
    image_refs = []
    load_batch = ImageChunk.load_batch

    def record_and_load(chunk, request):
        image_refs.extend(chunk.image_refs)
        return load_batch(chunk, request)

    monkeypatch.setattr(ImageChunk, "load_batch", record_and_load)
    run_infer(input_path=composite_images)
    assert len(image_refs) == 6


def test_names_rename_columns_and_equal_names_merge_labels(run_infer, default_outputs, tmp_path):
    first, second = sorted(np.argsort(-read_part_areas(default_outputs).sum(axis=0))[:2])
    (tmp_path / "names.csv").write_text(f"{first},wet\n{second},Wet\nobject 0,sky\nobject 2,sky\nobject 1,wet\n")
    named_outputs = run_infer(names=tmp_path / "names.csv")
    for table_name in ("parts.csv", "areas.csv"):
        default_row, named_row = read_csv(default_outputs / table_name)[0], read_csv(named_outputs / table_name)[0]
        assert not {f"part_{first}", f"part_{second}", "object_2"} & set(named_row)
        expected = float(default_row[f"part_{first}"]) + float(default_row[f"part_{second}"])
        assert float(named_row["part:wet"]) == pytest.approx(expected)
    assert float(named_row["sky"]) == pytest.approx(float(default_row["object_0"]) + float(default_row["object_2"]))
    assert named_row["wet"] == default_row["object_1"]
    for row in read_csv(default_outputs / "parts.csv"):
        for level, merged_id, canonical_id in (("parts", second, first), ("objects", 2, 0)):
            default_map = read_map(default_outputs, row["image"], level)
            expected = np.where(default_map == merged_id, canonical_id, default_map)
            assert np.array_equal(read_map(named_outputs, row["image"], level), expected)
    assert second not in np.concatenate(pq.read_table(named_outputs / "tokens.parquet")["part"].to_pylist())


@pytest.mark.parametrize(
    ("options", "min_intersection"),
    [
        ({"parts": 8}, 0.6),
        ({"parts": 4}, 0.6),
        ({"model": "bag"}, 0.93),
        ({"model": "scene", "parts": 12}, 0.6),
        ({"model": "constellation", "parts": 12}, 0.6),
    ],
)
def test_map_areas_agree_with_part_proportions(run_infer, fit_model, composite_images, options, min_intersection):
    outputs = run_infer(fit_model(**options), composite_images)
    proportions = read_numeric_columns(outputs / "parts.csv", "part_")
    assert np.minimum(proportions, read_part_areas(outputs)).sum(axis=1).mean() > min_intersection


def test_scene_model_map_is_translation_equivariant(run_infer, fit_model, scenes, tmp_path):
    pixels = np.asarray(Image.open(scenes / "coast/coast_001.jpg"))
    Image.fromarray(pixels).save(tmp_path / "original.png")
    Image.fromarray(pixels[np.arange(160).clip(0, 129) + 30]).save(tmp_path / "shifted.png")  # up by 30 rows
    outputs = run_infer(fit_model(model="scene", parts=12), tmp_path)
    original, shifted = (read_map(outputs, name, "objects") for name in ("original.png", "shifted.png"))
    assert np.mean(shifted[:130] == original[30:]) > max(0.8, np.mean(shifted == original) + 0.1)


def test_boundaries_follow_edges_and_preserve_thin_lines(tmp_path):
    rng = np.random.default_rng(0)
    (image_directory := tmp_path / "images").mkdir()
    masks = np.zeros((12, 160, 240), np.uint8)  # 0 is background, 1 is a disk, and 2 is a thin line
    for index, mask in enumerate(masks):
        cv2.circle(mask, rng.integers(50, 110, 2).tolist(), 35, 1, cv2.FILLED)
        cv2.line(mask, (int(rng.integers(160, 230)), 0), (int(rng.integers(160, 230)), 159), 2, 4)
        pixels = np.array([[70, 140, 60], [200, 70, 60], [40, 50, 190]])[mask] + rng.normal(0, 8, (160, 240, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(image_directory / f"{index}.png")
    vwlda.fit(image_directory, tmp_path / "model.npz", words=100, objects=3)
    vwlda.infer(tmp_path / "model.npz", image_directory, maps=tmp_path / "maps")
    part_maps = np.stack([read_map(tmp_path, f"{index}.png", "parts") for index in range(12)])
    assert compute_segmentation_metrics(zip(part_maps, masks, strict=True)).purity > 0.995
    part_to_class = np.array([np.bincount(masks[part_maps == part], minlength=3).argmax() for part in range(16)])
    assert np.mean(part_to_class[part_maps][masks == 2] == 2) > 0.9


def test_word_table_without_thumbnails_is_segmented(finished_run, scenes, tmp_path):
    table_path, model_path = tmp_path / "words.parquet", tmp_path / "model.npz"
    pq.write_table(pq.read_table(finished_run / "words.parquet").drop_columns("miniature"), table_path)
    assert vwlda.fit(table_path, model_path, parts=8)["fit"]["from_regions"]

    def measure_part_areas(model_path, input_path):
        vwlda.infer(model_path, input_path, areas=tmp_path / "areas.csv")
        return read_part_areas(tmp_path)

    for path in (model_path, finished_run / "model.npz"):  # fitted without and with thumbnails
        areas = measure_part_areas(path, table_path)
        assert np.median(areas.max(axis=1)) < 0.8
        assert len(set(areas.argmax(axis=1))) > 2
    assert measure_part_areas(model_path, scenes / "coast").max(axis=1).mean() < 0.8


@pytest.mark.parametrize(
    "options", [{"tiles": 1}, {"alpha": 0.1}, {"start": "random"}, {"method": "gibbs"}, {"parts": 7}]
)
def test_plain_lda_options_disable_prototypes(fit_model, options):
    assert ModelFile.from_file(fit_model(**{"parts": 8, "iterations": 4} | options)).prototypes is None
