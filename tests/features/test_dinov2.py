"""DINOv2 features, tested with the pretrained weights and with small randomly initialized networks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import vwlda
from tests.conftest import SAMPLES, copy_scenes
from tests.support import import_or_skip
from vwlda import SettingError, VwldaError
from vwlda.encoding.fisher_vector import unpack_fisher_vectors
from vwlda.encoding.sliding_window import encode_windows, quantize_tile
from vwlda.features import dinov2, extract_features, resolve_backbone_settings
from vwlda.images.raster import Window
from vwlda.io.formats.codebook_file import CodebookFile
from vwlda.options.extraction import DEFAULT_DINOV2_WEIGHTS, ExtractSettings

torch, transformers = import_or_skip("torch"), import_or_skip("transformers")
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STREET_PIXELS = np.array(Image.open(SAMPLES / "street" / "street_000.jpg").resize((224, 224)))


def save_random_network(directory, n_layers=1, seed=0):
    """Save a DINOv2 network with a hidden size of 24, and return the options that select it."""
    torch.manual_seed(seed)
    config = transformers.Dinov2Config(hidden_size=24, num_hidden_layers=n_layers, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(directory)
    return {"descriptors": "dinov2", "weights": str(directory)}


def extract_pretrained_features(use_bfloat16):
    """Extract the features of `STREET_PIXELS` with a newly loaded network, leaving the shared cache unchanged."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(dinov2, "_has_native_bfloat16", lambda device: use_bfloat16)
        monkeypatch.setattr(dinov2, "_load_backbone", cache(dinov2._load_backbone.__wrapped__))
        settings = resolve_backbone_settings(ExtractSettings(descriptors=("dinov2",)))
        return extract_features([STREET_PIXELS], settings)[0]


def read_fisher_vectors(path):
    return pq.read_table(path)["moments"].to_pylist()


@pytest.fixture(scope="module")
def float32_features():
    return extract_pretrained_features(use_bfloat16=False)


@pytest.fixture(scope="module")
def bfloat16_features():
    return extract_pretrained_features(use_bfloat16=True)


@pytest.fixture(scope="module")
def reference_tokens():
    """The normalized tokens of `STREET_PIXELS` after each layer, computed with transformers alone."""
    model = transformers.AutoModel.from_pretrained(DEFAULT_DINOV2_WEIGHTS)
    batch = torch.tensor((STREET_PIXELS / 255 - IMAGENET_MEAN) / IMAGENET_STD).permute(2, 0, 1)[None].float()
    tokens_by_layer = []
    with torch.inference_mode():
        state = model.embeddings(batch)
        for layer in model.encoder.layer:
            state = layer(state)
            tokens_by_layer.append(model.layernorm(state)[0].numpy())
    return tokens_by_layer


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    """A run with a two-layer network on nine scenes and a blank image: (images, output directory, options)."""
    root = tmp_path_factory.mktemp("dinov2")
    images = copy_scenes(root / "images", 3)
    Image.new("L", (50, 50)).save(images / "coast" / "blank.png")
    options = save_random_network(root / "network", n_layers=2) | {"words": 20, "parts": 3}
    vwlda.run(images, root / "out", **options)
    return images, root / "out", options


def test_pipeline_runs_end_to_end_with_pretrained_weights(tmp_path):
    images = copy_scenes(tmp_path / "images", 5)
    summary = vwlda.run(images, tmp_path / "out", descriptors="dinov2", words=40, parts=4)
    assert summary["predictions"]["metrics"]["accuracy"] == 1
    model_path = tmp_path / "out" / "model.npz"
    assert vwlda.info(model_path)["codebook"]["extraction"]["weights"] == DEFAULT_DINOV2_WEIGHTS
    row = pq.read_table(tmp_path / "out" / "words.parquet").to_pylist()[0]
    assert (len(set(row["x"])), len(set(row["y"])), len(row["word"])) == (17, 15, 255)
    assert vwlda.load(model_path).predict(SAMPLES / "street" / "street_030.jpg").tolist() == ["street"]


@pytest.mark.parametrize(("dtype", "min_similarity"), [("float32", 0.9995), ("bfloat16", 0.99)])
def test_patch_tokens_match_reference_forward_pass(dtype, min_similarity, reference_tokens, request):
    positions, vectors = request.getfixturevalue(f"{dtype}_features")["dinov2"]
    patch_tokens = reference_tokens[-1][1:]
    expected = patch_tokens - patch_tokens.mean(axis=0) / 2
    assert ((vectors * expected).sum(axis=1) / np.linalg.norm(expected, axis=1)).mean() > min_similarity
    np.testing.assert_allclose(positions[17] * 224, (21, 21), rtol=1e-6)


def test_global_embedding_holds_class_token_mean_and_std_of_last_six_layers(float32_features, reference_tokens):
    expected = []
    for tokens in reference_tokens[6:]:
        expected += [tokens[0], tokens[1:].mean(axis=0), tokens[1:].std(axis=0)]
    np.testing.assert_allclose(float32_features["dinov2-summary"].vectors, expected, atol=0.02)


def test_local_weights_are_recorded_and_verified(tmp_path):
    images = copy_scenes(tmp_path / "images", 3)
    options = save_random_network(tmp_path / "network")
    summary = vwlda.run(images, tmp_path / "out", words=20, parts=3, **options)
    assert summary["model"]["codebook"]["extraction"]["weights"] == str(tmp_path / "network")
    with pytest.raises(SettingError, match="--device abacus"):
        vwlda.classify(tmp_path / "out" / "model.npz", images, device="abacus")

    save_random_network(tmp_path / "network", seed=1)
    dinov2._load_backbone.cache_clear()
    with pytest.raises(VwldaError, match="no longer holds the weights"):
        vwlda.classify(tmp_path / "out" / "model.npz", images)


def test_checkpoint_with_renamed_parameters_is_rejected(tmp_path):
    from safetensors.torch import load_file, save_file

    options = save_random_network(tmp_path)
    path = tmp_path / "model.safetensors"
    renamed = {name.replace("encoder.layer", "blocks"): tensor.clone() for name, tensor in load_file(path).items()}
    save_file(renamed, path, {"format": "pt"})
    with pytest.raises(VwldaError, match=r"lacks 18 of the network's weights.*such as blocks\.0"):
        resolve_backbone_settings(ExtractSettings(**options))


def test_torch_thread_count_is_restored():
    original_count = torch.get_num_threads()
    torch.set_num_threads(3)
    with dinov2._limit_torch_threads():
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == 3
    torch.set_num_threads(original_count)


def test_files_with_and_without_global_embeddings_interoperate(small_run, tmp_path):
    images, global_run, options = small_run
    local_run = tmp_path / "local"

    def resolve_without_global_embedding(settings, resolve=dinov2.resolve_backbone_settings):
        return replace(resolve(settings), n_global_embedding_rows=None)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(dinov2, "resolve_backbone_settings", resolve_without_global_embedding)
        vwlda.run(images, local_run, **options)
    for codebook_run, features_run in ((local_run, global_run), (global_run, local_run)):
        vwlda.words(features_run / "features", codebook_run / "codebook.npz", tmp_path / "words.parquet")
        assert read_fisher_vectors(tmp_path / "words.parquet") == read_fisher_vectors(codebook_run / "words.parquet")
        vwlda.fit(images, tmp_path / "model.npz", codebook=codebook_run / "codebook.npz", parts=3)

    # The global embedding adds 3 x 24 values of 4 bits each. The first image is the blank one.
    vectors = read_fisher_vectors(global_run / "words.parquet")
    assert len(vectors[0]) - len(read_fisher_vectors(local_run / "words.parquet")[0]) == 3 * 24 // 2
    assert not any(vectors[0])
    assert any(vectors[1][-36:])


def test_sliding_window_averages_global_embeddings_of_overlapped_tiles(small_run):
    _, run_directory, _ = small_run
    codebook = CodebookFile.from_file(run_directory / "codebook.npz").codebook
    paths = [SAMPLES / name / f"{name}_020.jpg" for name in ("coast", "street")]
    features = extract_features([np.array(Image.open(path))[:128, :128].copy() for path in paths], codebook.settings)
    tile_bounds = [Window(0, 0, 128, 128), Window(128, 0, 128, 128)]
    tiles = [quantize_tile(codebook, *pair) for pair in zip(features, tile_bounds, strict=True)]
    packed_vectors = encode_windows(codebook, tiles, [tile_bounds[1], Window(32, 0, 128, 128)])[1]
    actual_embeddings = unpack_fisher_vectors(packed_vectors)[:, -72:]

    left, right = (tile_features["dinov2-summary"].vectors.astype(float) for tile_features in features)
    for actual, embedding in zip(actual_embeddings, (right, 0.75 * left + 0.25 * right), strict=True):
        z_scores = ((embedding - codebook.global_quantizer.means) / codebook.global_quantizer.stds).ravel()
        np.testing.assert_allclose(actual, (2.2 * z_scores / np.sqrt((z_scores**2).mean())).clip(-7, 7), atol=0.51)


@pytest.mark.parametrize(("device", "expected_thread_count"), [("mps", 1), ("mps:0", 1), ("cpu", 3)])
def test_mps_is_used_from_one_thread(tmp_path, monkeypatch, device, expected_thread_count):
    """The mock device is the CPU, with a record of the threads that load and run the network."""
    settings = resolve_backbone_settings(ExtractSettings(**save_random_network(tmp_path)))
    expected = extract_features([STREET_PIXELS], settings)[0]["dinov2"].vectors
    backbone, thread_ids, barrier = dinov2._load_backbone(settings.weights, "cpu"), set(), threading.Barrier(3)

    def load_mock_backbone(weights, device):
        thread_ids.add(threading.get_ident())
        return backbone

    def extract_concurrently(index):
        barrier.wait()
        return extract_features([STREET_PIXELS], settings, device)[0]["dinov2"].vectors

    monkeypatch.setattr(dinov2, "_load_backbone", load_mock_backbone)
    backbone.model.register_forward_pre_hook(lambda *args: thread_ids.add(threading.get_ident()))
    with ThreadPoolExecutor(3) as executor:
        assert all(np.array_equal(vectors, expected) for vectors in executor.map(extract_concurrently, range(3)))
    assert len(thread_ids) == expected_thread_count
