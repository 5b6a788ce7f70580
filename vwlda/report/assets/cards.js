// Cards for concepts, clusters and images, and the lists that hold them.

/**
 * Return a Map from each concept of `level` to the {preview, area} of the maps that show it, by descending area. Areas
 * on coarse maps rank at a quarter of their value. Large rasters occur only through their windows.
 */
const getOccurrences = memoize((level) => {
  const occurrences = previews
    .filter(({ map, image, bounds }) => map && (bounds || !isLargeRaster(image)))
    .flatMap((preview) =>
      [...getConceptAreas(level, preview.map)]
        .filter(([, area]) => area >= MIN_VISIBLE_AREA)
        .map(([concept, area]) => ({ concept, area, preview })),
    );
  const ranked = sortDescending(occurrences, ({ area, preview }) => (preview.map.isCoarse ? area / 4 : area));
  return groupBy(ranked, ({ concept }) => concept);
});

/**
 * Return {preview, part} exemplars of `concept`, the best first and each preview once. An object interleaves the
 * exemplars of its parts at rates proportional to their mean proportions.
 */
const getExemplars = memoize((concept) => {
  const candidates = getMemberParts(concept).flatMap((part) => {
    const partPreviews = (getOccurrences("part").get(part) ?? []).map(({ preview }) => preview);
    const embedded = partPreviews.filter(({ jpeg }) => jpeg);
    const displayable = embedded.length ? embedded : partPreviews.filter(({ bounds }) => !bounds);
    return displayable.map((preview, rank) => ({ preview, part, sortKey: (rank + 0.5) / (part.proportion + 1e-9) }));
  });
  const ranked = sortAscending(candidates, ({ sortKey }) => sortKey);
  return [...groupBy(ranked, ({ preview }) => preview).values()].map(([exemplar]) => exemplar);
});

const hasCrops = (concept) => hasPixels && getExemplars(concept).length > 0;
const renderTileGrid = (columnCount, rowCount, tiles) =>
  createHtml("div", { class: "tile-grid", style: `--columns:${columnCount};--rows:${rowCount}` }, tiles);

function renderCropGrid(concept, columnCount, rowCount) {
  const exemplars = getExemplars(concept).slice(0, columnCount * rowCount);
  const crops = exemplars.map((exemplar) => renderCrop(exemplar, concept));
  return renderTileGrid(columnCount, rowCount, crops);
}

/** Render the largest full square of crops up to `maxSide` by `maxSide`, or the words of `concept` if it has none. */
function renderMosaic(concept, maxSide) {
  if (!hasCrops(concept)) return renderConceptWords(concept);
  const side = Math.min(maxSide, Math.floor(Math.sqrt(getExemplars(concept).length)));
  return renderCropGrid(concept, side, side);
}

/** Render a link that holds `figure` and one line for each truthy entry of `captions`. */
function renderCard(attributes, figure, ...captions) {
  const captionLines = captions.map((caption) => caption && createSpan("caption", caption));
  return createHtml("a", attributes, figure, captionLines);
}

const listPartFlags = (concept) => [concept.isDead && "dead", isDuplicatePart(concept) && "duplicate"].filter(Boolean);

function renderConceptCard(concept, valueText = formatProportion(concept.proportion)) {
  const flags = listPartFlags(concept);
  return renderCard(
    { class: `card ${concept.level}-card`, href: getConceptUrl(concept), title: getConceptTitle(concept) },
    renderMosaic(concept, 2),
    [createSpan("value", valueText), renderConceptLabel(concept)],
    flags.length > 0 && createWarning(flags.join(", ")),
  );
}

/** Render a card for each of the [part index, value] `pairs`. */
function renderPartCards(pairs, formatValue) {
  const cards = pairs.map(([index, value]) => renderConceptCard(parts[index], formatValue(value)));
  return createDiv("cards", cards);
}

const renderPartList = (listedParts) =>
  renderPaginatedList(listedParts, renderConceptCard, { className: "cards", stateKey: "parts" });

/** Render [concept, value] `pairs` as a bar chart, with two crops of each concept. */
function renderConceptBars(pairs, formatValue = (value, concept) => formatPercent(value)) {
  const rows = pairs.map(([concept, value]) => ({
    concept,
    value,
    label: [hasCrops(concept) && renderCropGrid(concept, 2, 1), renderConceptLabel(concept)],
    text: formatValue(value, concept),
    href: getConceptUrl(concept),
    color: getConceptColor(concept),
  }));
  return renderBarChart(rows);
}

/** Return the [class index, fraction] pairs of the labelled images in `cluster`, by descending fraction. */
function computeClassFractions(cluster) {
  const labelledImages = getClusterMembers(cluster).filter(hasLabel);
  const imagesByLabel = [...groupBy(labelledImages, getLabel)];
  return sortByValue(imagesByLabel.map(([label, members]) => [label, members.length / labelledImages.length]));
}

function renderClusterCard(cluster) {
  const members = getClusterMembers(cluster);
  const [majorityLabel, majorityFraction] = computeClassFractions(cluster)[0] ?? [];
  const side = members.length < 4 ? 1 : 2;
  const renderTile = (image) => createDiv("preview-box cover", renderPreview(getPreview(image)));
  return renderCard(
    { class: "card cluster-card", href: getClusterUrl(cluster) },
    renderTileGrid(side, side, members.slice(0, side ** 2).map(renderTile)),
    [createSpan("value", formatNumber(clusters[cluster].size)), createSwatch(cluster), getClusterTitle(cluster)],
    majorityFraction && createMutedText(`${formatPercent(majorityFraction)} ${getClassName(majorityLabel)}`),
  );
}

function getPredictionCaptions(image) {
  if (!hasPrediction(image)) return [getLabelName(image)];
  const prediction = `${getClassName(getPrediction(image))} ${formatPercent(getConfidence(image))}`;
  if (!isMisclassified(image)) return [prediction];
  return [`Labelled ${getLabelName(image)}`, createWarning(`Predicted ${prediction}`)];
}

/** Return one caption line with `valueText` and the label of `image`. */
const getValueCaptions = (image, valueText) => [[valueText, " ", createMutedText(getLabelName(image))]];

const renderSelectedOverlay = (preview) => renderMapOverlay(preview, viewState.overlay);

function renderOverlaySelector() {
  if (!hasMaps || !hasPixels) return null;
  return renderRadioGroup("overlay", "Overlay", { none: "Images", object: "Objects", part: "Parts" });
}

/**
 * Render a paginated grid of `items`, which are images or previews. An image that is opened from it pages through the
 * same list. `getCaptions(image, preview)` returns the caption lines, and `renderOverlay(preview)` may be null.
 */
function renderGallery(items, options = {}) {
  const { getCaptions = getPredictionCaptions, renderOverlay = renderSelectedOverlay } = options;
  const { className = "gallery", stateKey = "images", pageSize } = options;
  const handleClick = () => setImageSequence([...new Set(items.map((item) => item.image ?? item))]);
  function renderImageCard(item) {
    const preview = typeof item === "number" ? getPreview(item) : item;
    const { image } = preview;
    return renderCard(
      { class: "card image-card", href: getImageUrl(image), title: getImageId(image), click: handleClick },
      renderPreviewBox(preview, renderOverlay?.(preview)),
      ...getCaptions(image, preview),
      createSpan("file-name", images.fileName[image]),
    );
  }
  return renderPaginatedList(items, renderImageCard, { className, stateKey, pageSize });
}
