"""The spec of descriptors from an external extractor (`--vectors`), which are read from files instead of computed."""

from vwlda.features.spec import DescriptorSpec
from vwlda.options.extraction import ExtractSettings

IMPORTED_DESCRIPTOR_NAME = "imported"


def build_specs(settings: ExtractSettings, device: str) -> list[DescriptorSpec]:
    """Return the single spec, whose patch size is nominal."""
    return [DescriptorSpec(IMPORTED_DESCRIPTOR_NAME, 24, settings.vector_length or 0, None, dtype="float32")]
