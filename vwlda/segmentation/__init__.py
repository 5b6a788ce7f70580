"""Segmentation of images into parts (LDA topics) and objects (groups of parts).

The input is the tokens and the thumbnail of an image, and the output is a part index for every pixel. The data flows
through the modules in this order.

Features, for both fitting and inference:

1. `superpixels` divides the thumbnail into 256 SLIC superpixels, and `segmented_image` holds them with the tokens.
2. `feature_config` measures the collection, and derives the kernels and weights of the next step.
3. `embedding` combines the color of each superpixel (`color_codebook`) with the nearby words into one unit vector.

Fitting:

4. `prototypes` holds the sample of embedded images, and defines the result of the fit.
5. `training` clusters the embeddings into parts, and adds the small things that `rare_parts` finds. It assigns the
   tokens that initialize the topic model. `warm_start` does so from a previous model.
6. `cell_model` holds what each part emits in a cell of a few pixels: words, and a color (`part_colors`).
7. `dendrogram` merges the parts into a hierarchy, by `part_similarity`. A cut gives the objects.

Inference:

8. `segmenter` computes the part probabilities of each superpixel.
9. `label_map` interpolates them with the `bilateral` filter as the prior of each cell, computes the cell's posterior,
   and upsamples it to one label per pixel. `tiled` does so for a large raster.
10. `blocks` carries the labels of a whole image, or of one block of a large raster, and measures areas.
11. `legend` maps parts and objects to the user's names.
12. `rendering` encodes the blocks as PNG, TIFF and JPEG files.
"""
