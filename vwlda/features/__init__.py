"""Local feature extraction: the stage between image preprocessing and quantization into visual words.

For each value of `--descriptor`, `SPEC_BUILDER_PATHS` names a function of `(settings, device)` in this package, which
returns one `DescriptorSpec` for each scale or variant of that descriptor.
"""

from collections.abc import Sequence
from pkgutil import resolve_name

import numpy as np

from vwlda.features.dihedral import DihedralTransform
from vwlda.features.spec import DescriptorInput, DescriptorSpec, LocalFeatures
from vwlda.images.preprocessing import PreprocessedImage
from vwlda.options.common import DEFAULT_DEVICE
from vwlda.options.extraction import SPEC_BUILDER_PATHS, ExtractSettings

ImageFeatures = dict[str, LocalFeatures]  # all features of one image, keyed by `DescriptorSpec.name`


def build_descriptor_specs(settings: ExtractSettings, device: str = DEFAULT_DEVICE) -> list[DescriptorSpec]:
    """Return the specs of all descriptors in `settings`, in the order of their word ranges."""
    builders = [resolve_name(f"{__name__}.{SPEC_BUILDER_PATHS[name]}") for name in settings.descriptors]
    return [spec for build_specs in builders for spec in build_specs(settings, device)]


def extract_features(
    images: Sequence[PreprocessedImage | np.ndarray], settings: ExtractSettings, device: str = DEFAULT_DEVICE
) -> list[ImageFeatures]:
    """Compute the local features of `images`, which are already downscaled. Arrays are uint8 grayscale or RGB.

    An image without valid pixels has no features, and neither has a whole image of one uniform color. A uniform
    window does have features, because it can show a real surface such as calm water.
    """
    inputs: dict[int, DescriptorInput] = {}
    for index, image in enumerate(images):
        if not isinstance(image, PreprocessedImage):
            image = PreprocessedImage(image, image.shape[1], len(image))
        descriptor_input = DescriptorInput.from_image(image, settings)
        if not image.is_empty and (image.is_window or not descriptor_input.is_blank):
            inputs[index] = descriptor_input
    # Patch grids and networks are not symmetric. For rotated and mirrored copies to give the same patches, features
    # are computed in a canonical orientation and then transformed back.
    transforms: dict[int, DihedralTransform] = {}
    canonical_inputs = list(inputs.values())
    if settings.orientation == "any":
        transforms = {index: DihedralTransform.find_canonical_transform(inputs[index].gray) for index in inputs}
        canonical_inputs = [inputs[index].apply_transform(transforms[index]) for index in inputs]

    results: list[ImageFeatures] = [{} for _ in images]
    for spec in build_descriptor_specs(settings, device):
        for image_features in results:
            image_features[spec.name] = LocalFeatures.create_empty(spec.vector_length, spec.dtype)
        if not spec.compute_features:
            continue
        for index, features in zip(inputs, spec.compute_features(canonical_inputs), strict=True):
            if transforms:
                features = _restore_features(features, transforms[index], spec)
            if not spec.is_global:
                features = inputs[index].filter_valid_features(features, spec.patch_size)
            results[index][spec.name] = features
    return results


def _restore_features(features: LocalFeatures, transform: DihedralTransform, spec: DescriptorSpec) -> LocalFeatures:
    """Map features that were computed after `transform` back to the original orientation."""
    positions, vectors = features
    if spec.dihedral_permutations is not None:
        vectors = transform.restore_vectors(vectors, spec.dihedral_permutations)
    return LocalFeatures(transform.restore_positions(positions), vectors)


def resolve_backbone_settings(settings: ExtractSettings) -> ExtractSettings:
    """Fill in the fields of `settings` that depend on the pretrained network, if one is used. This loads it."""
    if "dinov2" not in settings.descriptors:
        return settings
    from vwlda.features import dinov2

    return dinov2.resolve_backbone_settings(settings)


def compute_image_batch_size(settings: ExtractSettings) -> int:
    """Return the number of images per batch: 32 up to 400 x 400 pixels and 8 bands, and fewer above to bound memory."""
    n_bands = max([8, *settings.multiband_counts])
    return max(1, min(32, 32 * 400**2 * 8 // (settings.max_side**2 * n_bands)))
