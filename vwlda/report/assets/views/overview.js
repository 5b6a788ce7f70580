// The first view: the main concepts and clusters, followed by the map and a summary of the checks.

const MAX_SMALL_COLLECTION_SIZE = 12; // Up to this many images are shown directly, without clusters or checks.

const createSeeAllLink = (href, count) => createLink(href, `See all ${formatNumber(count)}`);

/** Render notices about what the report lacks, with the remedy. */
function renderLimitations() {
  const { errorCount, skippedCount, hasImageRoot, hasPositions } = sourceFiles;
  const renderRemedy = () => ["pass their directory as ", createCode("--images"), "."];
  return [
    allImages.length < runStats.imageCount &&
      createNotice(
        `This page lists ${formatNumber(allImages.length)} of the ${formatNumber(runStats.imageCount)} images. `,
        "Proportions, sizes and accuracy cover all of them.",
      ),
    errorCount > 0 &&
      createNotice(
        `${formatCount(errorCount, "image")} could not be rendered: moved, changed or unreadable. If they have moved, `,
        renderRemedy(),
      ),
    skippedCount > 0 && createNotice(`Skipped ${formatCount(skippedCount, "unreadable file")}.`),
    !hasImageRoot && createHint("The input records no source images. If they exist, ", renderRemedy()),
    hasImageRoot && !hasPositions && createHint("The input has no token positions, so there are no maps."),
  ];
}

function renderConceptSummary(maxCards) {
  const concepts = getRankedConcepts(primaryLevel);
  const linkText = `${primaryLevel === "object" ? "See and name all" : "See all"} ${formatNumber(concepts.length)}`;
  const cards = concepts.slice(0, maxCards).map((concept) => renderConceptCard(concept));
  return createSection(
    createHeadingRow(`${capitalizeText(primaryLevel)}s`, createLink(`#${primaryLevel}s`, linkText)),
    hasPixels ? "Recurring content within the images, with its mean proportion." : describeWordCharts(),
    createDiv(concepts.length <= 6 ? "cards medium" : "cards", cards),
  );
}

function renderClusterSummary(maxCards) {
  return createSection(
    createHeadingRow("Clusters", createSeeAllLink("#groups", clusters.length)),
    "Sets of similar images, with their sizes.",
    createDiv("cards", listIndices(clusters.length).slice(0, maxCards).map(renderClusterCard)),
  );
}

function renderImageSummary(maxCards) {
  const renderOverlay = (preview) => isLargeRaster(preview.image) && renderMapOverlay(preview, "object");
  return createSection(
    createHeadingRow("Images", createSeeAllLink("#images", allImages.length)),
    allImages.some(isLargeRaster) ? "Large rasters are shown with their object map." : "Open an image to see its map.",
    renderGallery(allImages.slice(0, maxCards), { renderOverlay, className: "gallery wide" }),
  );
}

function renderOverviewStats() {
  const createCountEntry = (count, noun, href) => count > 0 && [formatNumber(count), pluralizeNoun(count, noun), href];
  const objectsLabel = `${pluralizeNoun(objects.length, "object")}, made of ${formatCount(parts.length, "part")}`;
  const { accuracy, testImageCount } = runStats;
  return renderStats([
    primaryLevel === "object" && [formatNumber(objects.length), objectsLabel, "#objects"],
    primaryLevel === "part" && createCountEntry(parts.length, "part", "#parts"),
    hasClusters && createCountEntry(clusters.length, "cluster", "#groups"),
    accuracy !== null && [
      formatPercent(accuracy, 1),
      `accuracy on ${formatCount(testImageCount, "test image")}`,
      "#classes",
    ],
    groundTruth && [formatPercent(groundTruth.tokenAccuracy, 1), "of tokens assigned to their true part", "#fit"],
    ...CHECKS.map((check) => createCountEntry(check.getFindings().length, check.noun, check.url)),
  ]);
}

function renderOverview() {
  const maxCards = getContentWidth() > 900 ? 12 : 6;
  const isSmallCollection = allImages.length <= MAX_SMALL_COLLECTION_SIZE;
  const renderCollectionSummary = hasClusters && !isSmallCollection ? renderClusterSummary : renderImageSummary;
  return [
    createHeading(`Overview of ${formatCount(runStats.imageCount, "image")}`),
    renderOverviewStats(),
    renderLimitations(),
    hasPixels
      ? createDiv("two-columns", renderConceptSummary(maxCards), renderCollectionSummary(maxCards))
      : [groundTruth ? renderGroundTruthSection() : renderConceptSummary(4 * maxCards), renderSweepSection()],
    hasLayout &&
      createSection(
        createHeadingRow("Map of the collection", createLink("#map", "Open the map")),
        "Similar images lie near each other. Colors show the clusters.",
        renderStaticMap(),
      ),
    hasPixels && images.anomalyScore && !isSmallCollection && CHECKS.map(renderCheckSummary),
  ];
}
