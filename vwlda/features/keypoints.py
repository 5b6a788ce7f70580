"""Sparse features at keypoints that OpenCV detects: `--descriptor sift` and `--descriptor orb`.

SIFT (Lowe, 2004) is normalized as RootSIFT. ORB (Rublee et al., 2011) has 256 bits, packed into 32 bytes.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from vwlda.features.spec import DescriptorInput, DescriptorSpec, LocalFeatures
from vwlda.options.extraction import ExtractSettings

ORB_PATCH_SIZE = 31  # pixels


def build_sift_specs(settings: ExtractSettings, device: str) -> list[DescriptorSpec]:
    """Return the single SIFT spec, whose patch size is a typical value."""
    return [DescriptorSpec("sift", 24, 128, _compute_sift_features)]


def build_orb_specs(settings: ExtractSettings, device: str) -> list[DescriptorSpec]:
    """Return the single ORB spec."""
    return [DescriptorSpec("orb", ORB_PATCH_SIZE, 32, _compute_orb_features, is_binary=True)]


def _compute_sift_features(images: Sequence[DescriptorInput]) -> list[LocalFeatures]:
    return [_convert_to_root_sift(*_detect_features(image.gray, cv2.SIFT.create())) for image in images]


def _convert_to_root_sift(positions: np.ndarray, vectors: np.ndarray) -> LocalFeatures:
    """L1-normalize `vectors` and take square roots (Arandjelovic and Zisserman, 2012), scaled by 512 to uint8."""
    root_vectors = 512 * np.sqrt(vectors / np.maximum(vectors.sum(axis=1, keepdims=True), 1))
    return LocalFeatures(positions, root_vectors.clip(0, 255).round().astype(np.uint8))


def _compute_orb_features(images: Sequence[DescriptorInput]) -> list[LocalFeatures]:
    border = ORB_PATCH_SIZE // 2 + 1  # OpenCV's default, a whole patch, would exclude most of a small image.
    detector = cv2.ORB.create(nfeatures=1000, patchSize=ORB_PATCH_SIZE, edgeThreshold=border, fastThreshold=10)
    return [_detect_features(image.gray, detector) for image in images]


def _detect_features(gray: np.ndarray, detector: cv2.Feature2D) -> LocalFeatures:
    """Detect and describe the keypoints of a uint8 (height, width) image."""
    # OpenCV's image pyramids fail on very narrow images, which are too small to contain a keypoint.
    keypoints, vectors = detector.detectAndCompute(gray, None) if min(gray.shape) >= 16 else ((), None)
    if vectors is None or not keypoints:
        return LocalFeatures.create_empty(detector.descriptorSize())
    centers = np.array([keypoint.pt for keypoint in keypoints]) + 0.5  # OpenCV puts pixel centers at integers.
    return LocalFeatures((centers / gray.shape[::-1]).astype(np.float32), vectors)
