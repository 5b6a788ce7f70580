"""Deep features (`--descriptor dinov2`): the patch tokens of a DINOv2 vision transformer (Oquab et al., 2023).

Every patch token also encodes much of its whole image. Subtracting a fraction of the image's mean token makes the
tokens more local, so that visual words recur across images.

The same forward pass gives a global embedding for classification and image similarity. It consists of the class token
and the mean and standard deviation of the patch tokens, at several layers in the second half of the network.

torch and transformers come with the optional extra `deep`, and are imported on first use.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np
import xxhash

from vwlda.errors import SettingError, VwldaError
from vwlda.features.spec import DescriptorInput, DescriptorSpec, LocalFeatures
from vwlda.options.common import DEFAULT_DEVICE
from vwlda.options.extraction import DEFAULT_DINOV2_WEIGHTS, ExtractSettings

ResultT = TypeVar("ResultT")

# Each image is resized so that it has about this many patch tokens.
TARGET_PATCH_COUNT = 256
MEAN_TOKEN_REMOVAL_FRACTION = 0.5
# A larger vocabulary has image-specific words, which split a part according to the images that it occurs in.
DINOV2_MAX_WORDS = 640
POOLED_LAYER_COUNT = 6  # layers in the global embedding
_GLOBAL_EMBEDDING_NAME = "dinov2-summary"
_IMAGENET_MEAN, _IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32) * 255
_torch_lock = threading.Lock()
_saved_thread_counts: list[int] = []  # one entry per active `_limit_torch_threads` context
_mps_executor = ThreadPoolExecutor(1, "vwlda-mps")  # Its thread starts with the first task.


class _Backbone(NamedTuple):
    """A loaded network, and the hash of its weights."""

    model: Any
    weights_digest: str


def build_specs(settings: ExtractSettings, device: str) -> list[DescriptorSpec]:
    """Return the spec of the patch tokens, followed by that of the global embedding if `settings` has one."""
    vector_length = settings.vector_length or 0
    compute_tokens = partial(_compute_dinov2_features, settings, device)
    token_spec = DescriptorSpec(
        "dinov2", 28, vector_length, compute_tokens, dtype="float16", vocabulary_weight=4, max_words=DINOV2_MAX_WORDS
    )
    if not settings.n_global_embedding_rows:
        return [token_spec]
    global_spec = DescriptorSpec(
        _GLOBAL_EMBEDDING_NAME, 0, vector_length, _get_embeddings, dtype="float16", vocabulary_weight=0, is_global=True
    )
    return [replace(token_spec, fisher_weight=0.25), global_spec]


def resolve_backbone_settings(settings: ExtractSettings) -> ExtractSettings:
    """Load the network, and record its location, its output shapes and the hash of its weights in `settings`."""
    weights = settings.weights or DEFAULT_DINOV2_WEIGHTS
    if Path(weights).expanduser().is_dir():
        weights = str(Path(weights).expanduser().resolve())
    model, weights_digest = _get_backbone(weights, DEFAULT_DEVICE)
    settings = replace(settings, weights=weights, weights_digest=weights_digest, vector_length=model.config.hidden_size)
    return replace(settings, n_global_embedding_rows=3 * len(_select_pooled_layers(model)))


def _select_pooled_layers(model: Any) -> list[int]:
    """Return evenly spaced one-based layer numbers from the second half of the network, up to the last layer."""
    n_layers = model.config.num_hidden_layers
    return sorted({n_layers - index * n_layers // (2 * POOLED_LAYER_COUNT) for index in range(POOLED_LAYER_COUNT)})


def _run_on_device_thread(device: str, function: Callable[..., ResultT], *args: Any) -> ResultT:
    """Return `function(*args)`. All calls for MPS run on one thread, because concurrent use of MPS aborts torch."""
    return _mps_executor.submit(function, *args).result() if str(device).startswith("mps") else function(*args)


def _get_backbone(weights: str, device: str) -> _Backbone:
    """Return the cached network. The lock prevents several threads from loading it at once."""
    with _torch_lock:
        return _load_backbone(weights, device)


@cache
def _load_backbone(weights: str, device: str) -> _Backbone:
    """Load and validate the network that `weights` names: a Hugging Face model name or a local directory."""
    try:
        import torch
        import transformers
    except ImportError as error:
        raise VwldaError(
            "--descriptor dinov2 needs the extra `deep`. In vwlda's source directory, run: make deep "
            "(docs/install.md explains how to install it without make, and without gigabytes of CUDA libraries)"
        ) from error
    transformers.logging.disable_progress_bar()
    try:
        model, loading_info = transformers.AutoModel.from_pretrained(
            weights, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # The hub, its HTTP client and safetensors share no exception base class.
        reason = str(error).strip().split("\n")[0][:200].rstrip(".")
        raise VwldaError(f"Cannot load --weights {weights} ({reason}). Check the name and the connection.") from error
    if not model.config.model_type.startswith("dinov2"):
        raise VwldaError(f"{weights} is a {model.config.model_type} network. Set --weights to a DINOv2 network.")
    # transformers initializes missing parameters randomly. The mask token is used only in training.
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if not key.endswith("mask_token")):
        unexpected_keys = loading_info["unexpected_keys"]
        hint = f", and has unexpected ones such as {min(unexpected_keys)}" if unexpected_keys else ""
        raise VwldaError(
            f"{weights} lacks {len(missing_keys):,} of the network's weights, such as {missing_keys[0]}{hint}. "
            "Set --weights to a directory that transformers' `save_pretrained` wrote from a Dinov2Model."
        )
    # The hash ignores the names and the order of the parameters, which differ between versions of transformers.
    parameters = (tensor.detach().float().contiguous().numpy() for tensor in model.parameters())
    weights_digest = xxhash.xxh3_64_hexdigest(b"".join(sorted(map(xxhash.xxh3_64_digest, parameters))))
    try:
        torch_device = torch.device(device)
        model = model.to(torch_device, torch.bfloat16 if _has_native_bfloat16(torch_device) else torch.float32).eval()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:120]
        raise SettingError(f"--device {device} is not available ({reason}); try cpu.") from error
    return _Backbone(model, weights_digest)


def _has_native_bfloat16(device: Any) -> bool:
    """Return whether `device` supports bfloat16 in hardware. Emulated bfloat16 is slower than float32."""
    import torch

    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def _compute_token_grid_shape(height: int, width: int) -> tuple[int, int]:
    """Return (n_rows, n_columns) with about `TARGET_PATCH_COUNT` tokens and about the aspect ratio of the image."""
    n_rows = min(max(1, round(math.sqrt(TARGET_PATCH_COUNT * height / width))), TARGET_PATCH_COUNT)
    return n_rows, max(1, round(TARGET_PATCH_COUNT / n_rows))


@contextmanager
def _limit_torch_threads() -> Iterator[None]:
    """Limit torch to one thread, because each worker thread runs its own batch.

    A new thread inherits the most recently set limit, so overlapping contexts all restore the count that the first of
    them saved.
    """
    import torch

    with _torch_lock:
        _saved_thread_counts.append(_saved_thread_counts[0] if _saved_thread_counts else torch.get_num_threads())
        torch.get_num_threads()  # This initializes the limit of this thread, which would otherwise be inherited later.
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _torch_lock:
            torch.set_num_threads(_saved_thread_counts.pop())


def _compute_dinov2_features(
    settings: ExtractSettings, device: str, images: Sequence[DescriptorInput]
) -> list[LocalFeatures]:
    """Return the patch tokens of each image, and store its global embedding in `image.cache`."""
    weights = settings.weights or DEFAULT_DINOV2_WEIGHTS
    model, weights_digest = _run_on_device_thread(device, _get_backbone, weights, device)
    if weights_digest != settings.weights_digest:
        raise VwldaError(f"{settings.weights} no longer holds the weights that were used for extraction. Restore them.")
    # Only images with the same token grid can share a batch.
    indices_by_shape = defaultdict(list)
    for index, image in enumerate(images):
        indices_by_shape[_compute_token_grid_shape(*image.gray.shape)].append(index)
    batch_size = 4 if model.device.type == "cpu" else 32
    features: dict[int, LocalFeatures] = {}
    for (n_rows, n_columns), indices in indices_by_shape.items():
        size = n_columns * model.config.patch_size, n_rows * model.config.patch_size
        centers = np.meshgrid((np.arange(n_columns) + 0.5) / n_columns, (np.arange(n_rows) + 0.5) / n_rows)
        positions = np.stack(centers, axis=-1, dtype=np.float32).reshape(-1, 2)
        for start in range(0, len(indices), batch_size):
            batch_indices = indices[start : start + batch_size]
            batch = np.stack([_preprocess_backbone_input(images[index], size) for index in batch_indices])
            batch_tokens, batch_embeddings = _run_on_device_thread(device, _run_backbone, model, batch, len(positions))
            for index, tokens, embedding in zip(batch_indices, batch_tokens, batch_embeddings, strict=True):
                features[index] = LocalFeatures(positions, tokens)
                image_centers = np.full((len(embedding), 2), 0.5, np.float32)
                images[index].cache[_GLOBAL_EMBEDDING_NAME] = LocalFeatures(image_centers, embedding)
    return [features[index] for index in range(len(images))]


def _run_backbone(model: Any, batch: np.ndarray, n_patches: int) -> tuple[np.ndarray, np.ndarray]:
    """Run the network on a normalized (n_images, 3, height, width) `batch`.

    Return the L2-normalized patch tokens (n_images, `n_patches`, hidden_size) and the global embeddings
    (n_images, 3 * n_pooled_layers, hidden_size), both as float16.
    """
    import torch

    with _limit_torch_threads(), torch.inference_mode():
        output = model(torch.from_numpy(batch).to(model.device, model.dtype), output_hidden_states=True)
        inner_states = [model.layernorm(output.hidden_states[layer]) for layer in _select_pooled_layers(model)[:-1]]
        statistics = []
        for state in (*inner_states, output.last_hidden_state):
            state = state.float()
            tokens = state[:, -n_patches:]  # The class token and any register tokens come first.
            mean = tokens.mean(1)
            statistics += [state[:, 0], mean, (tokens - mean[:, None]).square().mean(1).sqrt()]
        embeddings = torch.stack(statistics, dim=1).half().cpu()
        # `tokens` and `mean` are now those of the last layer.
        tokens = torch.nn.functional.normalize(tokens - MEAN_TOKEN_REMOVAL_FRACTION * mean[:, None], dim=2)
    return tokens.half().cpu().numpy(), embeddings.numpy()


def _get_embeddings(images: Sequence[DescriptorInput]) -> list[LocalFeatures]:
    """Return the global embeddings that `_compute_dinov2_features` cached."""
    return [image.cache[_GLOBAL_EMBEDDING_NAME] for image in images]


def _preprocess_backbone_input(image: DescriptorInput, size: tuple[int, int]) -> np.ndarray:
    """Resize `image` to `size` (width, height), and return it as ImageNet-normalized float32 (3, height, width)."""
    needs_antialiasing = size[0] < image.gray.shape[1] * 0.75
    pixels = cv2.resize(image.pixels, size, interpolation=cv2.INTER_AREA if needs_antialiasing else cv2.INTER_CUBIC)
    return ((np.atleast_3d(pixels) - _IMAGENET_MEAN) / _IMAGENET_STD).transpose(2, 0, 1)
