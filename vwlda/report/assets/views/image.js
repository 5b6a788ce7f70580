// The view of one image: its prediction and the evidence for it, its map, and related images.

const MAX_EVIDENCE_PARTS = 4;
const MIN_EVIDENCE_RATIO = 1.2; // A part is evidence for a class if it is this many times as frequent as in the rival.
const MAX_DISPLAYED_RATIO = 20;
const MAX_LISTED_CONCEPTS = 6;

/** Return a Map from part index to the proportion that the model expects in the class. Small entries may be absent. */
const getClassProfile = memoize(
  (classIndex) => new Map(getTopEntries(content.classProfiles, classIndex, BASIS_POINT_SCALE)),
);
const perplexityByImage = new Map(runStats.imagePerplexities);
const isModelClass = (classIndex) => classIndex !== MISSING_INDEX && classIndex < runStats.modelClassCount;
const getLabelProbability = (image) => images.labelProbability[image] / BASIS_POINT_SCALE;
const createPanel = (title, ...children) =>
  createHtml("section", { class: "panel" }, createSubheading(title), children);

function renderPrediction(image) {
  const label = getLabel(image);
  const createSentence = (...children) => createHtml("p", { class: "prediction" }, children);
  if (!hasPrediction(image)) return hasLabel(image) && createSentence("Labelled ", createClassLink(label));
  const prediction = [createClassLink(getPrediction(image)), ` (${formatProbability(getConfidence(image))})`];
  const labelNote = isModelClass(label) ? formatProbability(getLabelProbability(image)) : "not a class of the model";
  const trainingNote = images.isOutOfFold[image]
    ? "This is a training image, so the prediction is out-of-fold: it comes from a classifier trained without it."
    : "The model was trained on this image, so the prediction is not a test.";
  return [
    isMisclassified(image)
      ? createSentence(
          [createWarning("Predicted "), prediction],
          [createWarning(", but labelled "), createClassLink(label), ` (${labelNote})`],
        )
      : createSentence("Predicted ", prediction, hasLabel(image) && ", which matches its label"),
    images.isSeen[image] > 0 && createHint(trainingNote),
    images.isUnknown[image] > 0 &&
      createNotice("Unknown: it resembles none of the classes, so the prediction is unreliable."),
  ];
}

/** Render the probabilities of the top classes and of the label. */
function renderProbabilityBars(image) {
  const topEntries = getTopEntries(images.predictions, image, BASIS_POINT_SCALE);
  const probabilities = new Map(topEntries.filter(([, probability], rank) => probability >= 0.005 || rank === 0));
  if (isModelClass(getLabel(image))) probabilities.set(getLabel(image), getLabelProbability(image));
  const rows = [...probabilities].map(([classIndex, value]) => ({
    label: createHtml(
      "span",
      {},
      getClassName(classIndex),
      classIndex === getLabel(image) && createMutedText(" (label)"),
    ),
    value,
    text: formatProbability(value),
    href: getClassUrl(classIndex),
  }));
  return renderBarChart(rows, 1);
}

/**
 * Render the parts of `preview` that are more frequent in `classIndex` than in `rivalIndex`. They are ranked by their
 * proportion of the image times the logarithm of that frequency ratio.
 */
function renderEvidencePanel(preview, classIndex, rivalIndex) {
  const smoothing = 0.02 / parts.length;
  const getFrequency = (index, part) => (getClassProfile(index).get(part.index) ?? 0) + smoothing;
  const computeRatio = (part) => getFrequency(classIndex, part) / getFrequency(rivalIndex, part);
  function formatRatio(ratio) {
    return ratio > MAX_DISPLAYED_RATIO ? `over ${MAX_DISPLAYED_RATIO}×` : `${formatNumber(ratio, ratio < 3 ? 1 : 0)}×`;
  }
  const proportions = preview.map ? rankConceptsByArea("part", preview.map) : getImageConcepts("part", preview.image);
  const scores = proportions
    .filter(([part, proportion]) => proportion >= MIN_VISIBLE_AREA && computeRatio(part) >= MIN_EVIDENCE_RATIO)
    .map(([part, proportion]) => [part, proportion * Math.log(computeRatio(part))]);
  const topScores = sortByValue(scores).slice(0, MAX_EVIDENCE_PARTS);
  const topParts = topScores.map(([part]) => part);
  const comparison = `in ${getClassName(classIndex)} than in ${getClassName(rivalIndex)}`;
  return createPanel(
    `Evidence for ${getClassName(classIndex)}`,
    topParts.length > 0 && preview.map && renderPreviewBox(preview, renderHighlightOverlay(preview, topParts, true)),
    createHint(
      topParts.length
        ? `The strongest parts, and the factor by which each is more frequent ${comparison}:`
        : `None of its parts is much more frequent ${comparison}. The classifier also uses finer features.`,
    ),
    renderConceptBars(topScores, (_, part) => formatRatio(computeRatio(part))),
  );
}

/** Render the evidence for the prediction against its rival: the label if that differs, and else the runner-up. */
function renderEvidencePanels(preview) {
  const prediction = getPrediction(preview.image);
  const label = getLabel(preview.image);
  if (isMisclassified(preview.image) && isModelClass(label)) {
    return [renderEvidencePanel(preview, prediction, label), renderEvidencePanel(preview, label, prediction)];
  }
  return renderEvidencePanel(preview, prediction, getRow(images.predictions.indices, preview.image)[1]);
}

function renderMapPanel(preview) {
  const options = { object: "Objects", part: "Parts", ...(isLargeRaster(preview.image) && { none: "Image" }) };
  const level = viewState.mapLevel ?? primaryLevel;
  return createPanel(
    createHeadingRow("Segmentation", renderRadioGroup("mapLevel", "Map level", options, level)),
    renderPreviewBox(preview, renderMapOverlay(preview, level, true)),
    preview.map.isCoarse &&
      createHint("A coarse map, from the tokens alone. ", createCode("vwlda infer --maps"), " follows the edges."),
  );
}

/** Render the largest objects and parts of `preview`. */
function renderCompositionPanels({ image, map }) {
  const objectProportions = map
    ? rankConceptsByArea("object", map).filter(([, area]) => area >= 0.005)
    : getImageConcepts("object", image);
  const renderPanel = (title, description, pairs) =>
    pairs.length > 0 &&
    createPanel(title, createHint(description), renderConceptBars(pairs.slice(0, MAX_LISTED_CONCEPTS)));
  return [
    shouldListObjects &&
      renderPanel("Top objects", map ? "By fraction of the map." : "By proportion of tokens.", objectProportions),
    renderPanel("Top parts", "By proportion of tokens.", getImageConcepts("part", image)),
  ];
}

function renderImageMetadata(image) {
  const [width, height] = getRow(images.size, image);
  const cluster = getCluster(image);
  const entries = [
    hasClusters && cluster !== MISSING_INDEX && createLink(getClusterUrl(cluster), getClusterTitle(cluster)),
    `${getCategory(images.split, image)} split`,
    sourceFiles.hasImageRoot && width > 0 && `${formatNumber(width)} × ${formatNumber(height)} pixels`,
    isLargeRaster(image) && `read in ${formatCount(images.windowCount[image], "window")}`,
    formatCount(images.tokenCount[image], "token"),
    perplexityByImage.has(image) && formatPerplexity(image),
  ];
  return createHint(joinChildren(entries, " · "));
}

const formatPerplexity = (image) => `perplexity ${formatNumber(perplexityByImage.get(image))}`;

function renderImageNotices(preview) {
  const { image, error, map } = preview;
  const hasWords = images.tokenCount[image] > 0;
  const isUnavailable = sourceFiles.hasImageRoot && !error && !getPreviewUrl(preview);
  const isMapOmitted = hasMaps && !map && hasWords;
  return [
    error && createNotice(`The preview could not be rendered from the image file: ${error}.`),
    isUnavailable && createNotice("This image is not embedded in the page, and a browser cannot load its file."),
    !hasWords && createNotice("This image has no words, so it has no parts. It may be blank."),
    isOutlier(image) && createNotice(createLink(OUTLIER_CHECK.url, "Outlier"), `: ${describeAnomaly(image)}.`),
    isLabelError(image) &&
      createNotice(
        [createLink(LABEL_ERROR_CHECK.url, "Suspected label error"), ": "],
        [createClassLink(images.suggestedLabel[image]), " is more probable."],
      ),
    isMapOmitted && createHint("The page has no map of this image. ", createCode("vwlda infer --maps"), " writes one."),
  ];
}

function renderImagePanels(preview) {
  const { image, map } = preview;
  const probabilityBars = hasPrediction(image) && renderProbabilityBars(image);
  const evidencePanels = hasPrediction(image) && renderEvidencePanels(preview);
  const compositionPanels = renderCompositionPanels(preview);
  const style = `--box-aspect:${clamp(getAspectRatio(preview), 0.8, 2.4)}`;
  if (isLargeRaster(image) && map) {
    return createHtml(
      "div",
      { class: "panels linked-highlight large-raster", style },
      renderMapPanel(preview),
      createDiv("panel-stack", compositionPanels),
      probabilityBars && createPanel("Class probabilities", probabilityBars),
      evidencePanels,
    );
  }
  return createHtml(
    "div",
    { class: "panels linked-highlight", style },
    (hasPixels || !map || probabilityBars) &&
      createPanel(
        hasPixels ? "Image" : "Parts",
        renderPreviewBox(preview, renderAnomalyMarker(preview)),
        probabilityBars,
      ),
    evidencePanels,
    map && renderMapPanel(preview),
    evidencePanels && map ? compositionPanels : createDiv("panel-stack", compositionPanels),
  );
}

/** Render the near-duplicates and the nearest neighbors of `image`. */
function renderRelatedImages(image) {
  const neighbors = images.neighbors ? getTopEntries(images.neighbors, image, PERCENT_SCALE) : [];
  const similarities = new Map(neighbors.filter(([neighbor]) => neighbor !== MISSING_INDEX));
  const duplicates = (getDuplicateSets().get(images.duplicateSet?.[image]) ?? []).filter((other) => other !== image);
  const getSimilarityCaptions = (neighbor) => getValueCaptions(neighbor, formatNumber(similarities.get(neighbor), 2));
  const options = { renderOverlay: null, className: "gallery related" };
  return [
    duplicates.length > 0 &&
      createSection(
        "Near-duplicates",
        "Identical or nearly identical images.",
        renderGallery(duplicates, { ...options, getCaptions: getSourceCaptions, stateKey: "duplicates", pageSize: 10 }),
      ),
    similarities.size > 0 &&
      createSection(
        "Similar images",
        ["As listed by ", createCode("vwlda similar"), ". A similarity of 1.00 means identical."],
        renderGallery([...similarities.keys()], { ...options, getCaptions: getSimilarityCaptions }),
      ),
  ];
}

function renderImageView(image) {
  const { imageSequence = allImages, url = "#images", title = "All images" } = getParentViewState(image) ?? {};
  const breadcrumb = createSpan(
    "breadcrumb muted",
    `${formatNumber(imageSequence.indexOf(image) + 1)} of ${formatNumber(imageSequence.length)} in `,
    createHtml("a", { rel: "up", href: url }, title),
  );
  // A long ID may wrap after each slash.
  const idSegments = getImageId(image).split(/(?<=\/)/);
  const heading = createHeading(idSegments.map((segment) => [segment, createHtml("wbr")]));
  return [
    renderPager(heading, { noun: "image", items: imageSequence, currentItem: image, getUrl: getImageUrl, breadcrumb }),
    renderPrediction(image),
    renderImageMetadata(image),
    renderImageNotices(getPreview(image)),
    renderImagePanels(getPreview(image)),
    renderRelatedImages(image),
  ];
}
