"""Comparison of whole images: retrieval, clustering, near-duplicates, anomaly detection and label errors.

The data flows through the modules in this order. `neighbors` provides the nearest-neighbor search for all of them.

Retrieval and clustering (`similar`, `group`):

1. `embedding` reduces the Fisher vector or the word histogram of each image to a short int8 embedding.
2. `similarity` diffuses the embeddings over their nearest-neighbor graph.
3. `clusters` runs k-means on the result, and `layout` projects it to two dimensions.
4. `collection` joins the embeddings to the image table, and is the interface to steps 2 and 3.

Anomaly detection (`check`):

5. `quality_features` measures the exposure, sharpness and word statistics of each image.
6. `anomaly_map` scores each location by how unlikely its words are there, and `distance_map` by how far its
   descriptors are from the training descriptors.
7. `outliers` computes three components from these and from word histograms, and `outlier_scores` combines them.
8. `reference` stores the fitted results of steps 1 and 7 in the model file.

Near-duplicates and label errors (`check`; `extract` also finds near-duplicates):

9. `signatures` proposes pairs of similar thumbnails, `alignment` verifies them, and `duplicates` forms the sets.
10. `inference` holds a model's part proportions and class probabilities, and computes their accuracy.
11. `label_errors` combines those probabilities with the labels of each image's neighbors.
12. `checks` applies steps 7, 9 and 11 to a collection, and holds the results.
"""
