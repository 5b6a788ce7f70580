// The JSON content that content.py embeds in the page, decoded, and the queries on it. All scripts use these terms:
//
//   image    An index into the columns of `images`.
//   concept  An entry of `parts` (LDA topics) or `objects` (sets of parts). Its `level` is "part" or "object".
//   preview  An entry of `previews`: an image, or the window of one at `bounds`, with an optional `jpeg` and `map`.
//   map      A run-length encoded grid with the part of each cell (see label_maps.js).

// These match packing.py.
const MISSING_INDEX = -1;
const BASIS_POINT_SCALE = 10000;
const PERCENT_SCALE = 100;
const TYPED_ARRAYS = { uint8: Uint8Array, int8: Int8Array, uint16: Uint16Array, int16: Int16Array, int32: Int32Array };

/**
 * Replace each result of `pack_integers` in `node` with a typed array whose `width` is its number of columns.
 * This is several times as fast as a JSON.parse reviver, which would be called for every file name.
 */
function unpackArrays(node) {
  if (node.dtype) {
    const array = new TYPED_ARRAYS[node.dtype](decodeBase64(node.data).buffer);
    return Object.assign(array, { width: node.width });
  }
  for (const key of Array.isArray(node) ? node.keys() : Object.keys(node)) {
    if (node[key] && typeof node[key] === "object") node[key] = unpackArrays(node[key]);
  }
  return node;
}

const content = unpackArrays(JSON.parse(document.getElementById("content").textContent));
const { runStats, sourceFiles, images, objects, parts, clusters, classes, confusionCells, previews, sprites } = content;

const getRow = (matrix, row) => matrix.subarray(row * matrix.width, (row + 1) * matrix.width);
/** Return the string of `image` in a dictionary-encoded column. */
const getCategory = ({ categories, codes }, image) => categories[codes[image]];
/** Return the [index, value] pairs in one row of a `pack_top_k` result, by descending value. */
const getTopEntries = ({ indices, values }, row, scale) =>
  Array.from(getRow(indices, row), (index, rank) => [index, values[row * values.width + rank] / scale]);

// Images

const allImages = listIndices(images.fileName.length);
const getImageId = (image) => getCategory(images.directory, image) + images.fileName[image];
/** Return a Map from each ID to the first image that has it. */
const getImagesById = memoize(() => new Map(allImages.map((image) => [getImageId(image), image]).reverse()));
const getLabel = (image) => images.label[image];
const hasLabel = (image) => getLabel(image) !== MISSING_INDEX;
const getCluster = (image) => images.cluster?.[image] ?? MISSING_INDEX;
const isLargeRaster = (image) => images.windowCount[image] > 0;
const hasPrediction = (image) => Boolean(images.predictions) && images.tokenCount[image] > 0;
const getPrediction = (image) => (hasPrediction(image) ? getRow(images.predictions.indices, image)[0] : MISSING_INDEX);
const getConfidence = (image) => getRow(images.predictions.values, image)[0] / BASIS_POINT_SCALE;
const isMisclassified = (image) => hasLabel(image) && hasPrediction(image) && getPrediction(image) !== getLabel(image);
const getClassName = (classIndex) => (classIndex === MISSING_INDEX ? "no prediction" : classes[classIndex].name);
/** Return the class name of `image`, or "" if it is unlabelled. */
const getLabelName = (image) => (hasLabel(image) ? getClassName(getLabel(image)) : "");

/** Return the labelled images that the model was not trained on, by descending confidence. */
const getTestImages = memoize(() => {
  if (runStats.accuracy === null) return [];
  const testImages = allImages.filter((image) => hasLabel(image) && !images.isSeen[image]);
  return sortDescending(testImages, getConfidence);
});

/** Return the images of `cluster`, the most central first. */
const getClusterMembers = memoize((cluster) => {
  const members = allImages.filter((image) => getCluster(image) === cluster);
  return sortAscending(members, (image) => images.centralityRank[image]);
});

// Concepts

const conceptsByLevel = { object: objects, part: parts };
const allConcepts = [...objects, ...parts];
for (const [level, concepts] of Object.entries(conceptsByLevel)) {
  concepts.forEach((concept, index) => Object.assign(concept, { level, index, key: `${level}_${index}` }));
}

/** Return the concepts of `level` by descending mean proportion. */
const getRankedConcepts = memoize((level) => sortDescending(conceptsByLevel[level], ({ proportion }) => proportion));
/** Return the parts of an object by descending mean proportion. A part consists of itself. */
const getMemberParts = memoize((concept) =>
  concept.level === "part" ? [concept] : getRankedConcepts("part").filter((part) => part.object === concept.index),
);
const isDuplicatePart = (concept) => concept.level === "part" && concept.duplicateOf !== null;
/** Convert [index, value] pairs to [concept, value] pairs. */
const resolveConcepts = (level, pairs) => pairs.map(([index, value]) => [conceptsByLevel[level][index], value]);
/** Return the top concepts of `level` in `record`, which is `images`, a cluster or a class. */
const selectTopConcepts = (record, level) => (level === "part" ? record.topParts : record.topObjects);

/** Return the [concept, proportion of tokens] pairs of `image`, by descending proportion. */
function getImageConcepts(level, image) {
  const pairs = getTopEntries(selectTopConcepts(images, level), image, PERCENT_SCALE);
  return resolveConcepts(level, pairs).filter(([, proportion]) => proportion > 0);
}

/** Return a Map from image to the proportion of `concept`, for the images that store it, by descending proportion. */
const getImageProportions = memoize((concept) => {
  const { indices, values } = selectTopConcepts(images, concept.level);
  const pairs = [];
  indices.forEach((index, offset) => {
    if (index !== concept.index || !values[offset]) return;
    pairs.push([Math.floor(offset / indices.width), values[offset] / PERCENT_SCALE]);
  });
  // `topImages` is more precise than the percentages. It comes first to set the order, and last to set the values.
  return new Map([...concept.topImages, ...sortByValue(pairs), ...concept.topImages]);
});

// Previews

const previewsByImage = new Map(previews.filter(({ bounds }) => !bounds).map((preview) => [preview.image, preview]));
/** Return the preview of the whole `image`, which is empty if the page has no assets for it. */
const getPreview = (image) => previewsByImage.get(image) ?? { image };

// Properties of the whole report

const hasMaps = previews.some(({ map }) => map);
const hasPixels = previews.some(({ jpeg }) => jpeg) || sprites.sheets.length > 0;
const hasLabelledImages = classes.some(({ size }) => size > 0);
const hasClusters = clusters.length > 1;
const hasLayout = clusters.length > 0 && allImages.length > 2;
// The page leads with objects, unless the parts are the classes or there are no pixels to recognize an object by.
const hasDistinctObjects = runStats.hasLearnedObjects || objects.length < parts.length;
const primaryLevel = hasPixels && !runStats.hasPartPerClass && hasDistinctObjects ? "object" : "part";
const shouldListObjects = primaryLevel === "object" || runStats.hasLearnedObjects;
