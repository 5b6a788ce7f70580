"""`vwlda.load`: apply a fitted model to images in memory, without writing files."""

import numpy as np

from vwlda.analysis.inference import InferenceResult
from vwlda.errors import VwldaError
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.loaders.chunks import encode_batch
from vwlda.io.loaders.extractor import DecodedBatch
from vwlda.io.loaders.in_memory import ImageInputs, map_decoded_batches, to_image_list
from vwlda.options.acquisition import AcquisitionOptions
from vwlda.options.common import DEFAULT_DEVICE, DeviceOptions
from vwlda.options.declaration import PathLike, RequiredPath, declare_option
from vwlda.pipeline.inference import require_classes, run_batch_inference


class _LoadOptions(AcquisitionOptions, DeviceOptions):
    """The arguments of `load`, which are converted and validated like those of a command."""

    model: RequiredPath = declare_option("MODEL", "A model file.", kw_only=False)


class LoadedModel:
    """A fitted model with its codebook and classifier, as returned by `load`.

    In every method, `images` is a path, bytes, a binary file, an array or a Pillow image, or a list of these, and the
    result has one row per image. An array has shape (height, width) or (height, width, n_bands), with color in RGB
    order. An instance may be used from several threads at once.
    """

    def __init__(self, options: _LoadOptions) -> None:
        self._options = options
        self._model_file = ModelFile.from_file(options.model)

    def __repr__(self) -> str:
        model = self._model_file.model
        return f"<vwlda {model.name}: {model.n_parts} parts, {model.n_words} words, {len(self.classes)} classes>"

    @property
    def classes(self) -> list[str]:
        """The class names, in the column order of `predict_proba`. Empty if the model was fitted without labels."""
        return list(self._model_file.classes)

    @property
    def word_given_part(self) -> np.ndarray:
        """The word distribution of each part, of shape (n_parts, n_words). Rows sum to 1."""
        return self._model_file.model.word_given_part

    def transform(self, images: ImageInputs) -> np.ndarray:
        """Return the part proportions, of shape (n_images, n_parts)."""
        return self._run_inference(images, should_classify=False).proportions

    def predict(self, images: ImageInputs) -> np.ndarray:
        """Return the most probable class name of each image, or None for an image that has no visual words."""
        return self._run_inference(images, should_classify=True).predict_labels()

    def predict_proba(self, images: ImageInputs) -> np.ndarray:
        """Return the class probabilities, of shape (n_images, n_classes), calibrated for a uniform class prior.

        A training image gets its out-of-fold probabilities.
        """
        return self._run_inference(images, should_classify=True).probabilities

    def unknown(self, images: ImageInputs) -> np.ndarray:
        """Return a boolean mask of the images that open-set recognition assigns to none of the classes."""
        return self._run_inference(images, should_classify=True).is_unknown

    def unknown_score(self, images: ImageInputs) -> np.ndarray:
        """Return the open-set score of each image. Higher is less similar to every class, and above 0 is unknown."""
        return self._run_inference(images, should_classify=True).unknown_score

    def _run_inference(self, images: ImageInputs, should_classify: bool) -> InferenceResult:
        """Encode `images` and run the model. The windows of a large image are aggregated into one row."""
        options = self._options
        if should_classify:
            require_classes(self._model_file, options.model)
        if self._model_file.codebook is None:
            raise VwldaError(f"{options.model} was fitted on a table without a codebook, so it cannot read images.")
        codebook = self._model_file.codebook.codebook

        def infer_batch(decoded: DecodedBatch) -> InferenceResult:
            batch = encode_batch(decoded.to_image_table(), decoded.image_features, codebook, decoded.thumbnails)
            return run_batch_inference(batch, self._model_file, should_classify)

        settings = codebook.settings.apply_input_options(options)
        image_list = to_image_list(images, settings)
        results = map_decoded_batches(infer_batch, image_list, settings, options.device, options.jobs)
        return InferenceResult.from_chunks(list(results)).aggregate_by_image()


def load(
    model: PathLike,
    *,
    device: str = DEFAULT_DEVICE,
    jobs: int | None = None,
    pixel_size: str | None = None,
    plane: str | int | None = None,
    resample: bool | None = None,
) -> LoadedModel:
    """Load the model file `model`, which `fit` or `run` wrote.

    `device` is the torch device for dinov2 descriptors. `jobs` is the number of threads, or None for all cores.
    `pixel_size`, `plane` and `resample` are the options of `classify`, and apply to every image given to the model.
    """
    options = _LoadOptions(model, device=device, jobs=jobs, pixel_size=pixel_size, plane=plane, resample=resample)
    return LoadedModel(options)
