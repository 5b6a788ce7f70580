"""Label maps of large rasters, computed in bounded memory and without seams.

Three kinds of rectangle occur. A raster is read in disjoint *windows*. It is segmented in overlapping *tiles* of the
same size. Its map is produced in disjoint *blocks*. The data flows through the modules in this order.

1. `random_crops` is used only in fitting. It shifts the training windows, so that parts do not depend on their grid.
2. `large_raster` collects the tokens of a raster's windows, and predicts the parts of the superpixels of each tile.
3. `sliding_window` is the alternative to step 2 for maps of classes. It predicts at a grid of points with a classifier.
4. `rasterizer` stores either kind of prediction in a spatial index, and produces the map block by block.
5. `voting` holds the arithmetic: it assembles tiles for steps 1 and 2, and blends the predictions for step 4.
"""
