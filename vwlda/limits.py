"""Limits on options and input sizes. Input that exceeds one is rejected before any large array is allocated."""

MAX_PIXELS = 300_000_000  # Pixels in an image that is decoded whole, or in an output map.
MAX_FILE_BYTES = 1 << 32  # Size of an image file that is read whole.
MIN_WORKING_SIDE = 32  # Lower bound of --max-side and of a nonzero --window, in pixels.
MIN_CHIP_SIDE = 4  # Lower bound of a window side that is derived from the training images, in pixels.
MAX_WORKING_SIDE = 4096  # Upper bound of --max-side, in pixels.
MAX_BANDS = 512
MIN_PIXEL_SIZE = 1e-13  # Bounds of --pixel-size, in meters.
MAX_PIXEL_SIZE = 1e7
MAX_UPSAMPLING = 4  # Ratio of an image's pixel size to the model's.
MAX_DOWNSAMPLING = 10  # Ratio of the model's pixel size to an image's.
MAX_DESCRIPTOR_LENGTH = 4096  # Dimensions of an imported descriptor.

MAX_CODEBOOK_WORDS = 1 << 16
MAX_WORDS = 1 << 20  # Vocabulary size of any word table, including one that has no codebook.
MAX_TOKENS_PER_IMAGE = 1 << 22
MAX_ROW_GROUP_TOKENS = 1 << 28  # Tokens in one Parquet row group of a word table, which is read whole.
MAX_TOKENS = 1 << 30  # Total tokens for the Gibbs samplers, LDA-C input and `sample`.
MAX_SAMPLED_IMAGES = 100_000_000  # Images that `sample` generates.

MAX_PARTS = 4096
MAX_OBJECTS = 1024
MAX_CLASSES = 2000
MAX_CHAINS = 100  # Gibbs chains.
MAX_TILES = 16  # Tiles along each side of an image (--tiles).
MAX_PARAMETER_ARRAY_SIZE = 1 << 27  # Elements of the largest parameter array, such as n_parts * n_words.
MIN_PRIOR = 1e-8  # Bounds of the Dirichlet concentration parameters `alpha` and `beta`.
MAX_PRIOR = 1e8

MAX_JOBS = 1024  # Threads.
