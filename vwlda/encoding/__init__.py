"""Encoding of local descriptors: the k-means codebook, the vector quantizer and Fisher vectors."""
