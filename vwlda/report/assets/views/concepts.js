// The views that list the objects and the parts, and the views of one object or part.

const EXEMPLAR_PAGE_SIZE = 12;

function renderObjectsView() {
  const renderEntry = (object) => createHtml("div", {}, renderConceptCard(object), renderNameInput(object));
  return [
    createHeading(formatCount(objects.length, "object")),
    createHint(
      runStats.hasLearnedObjects
        ? "An object is a set of related parts, such as sky or cytoplasm. "
        : "This model did not learn objects, so these are only sets of parts with similar words. ",
      "Each is shown with its mean proportion per image.",
    ),
    renderNameEditor(),
    renderPaginatedList(getRankedConcepts("object"), renderEntry, { className: "cards large", stateKey: "objects" }),
  ];
}

function renderPartsView() {
  const className = parts.length <= 24 ? "cards large" : "cards";
  return [
    createHeading(formatCount(parts.length, "part")),
    createHint(
      hasPixels && hasMaps ? "A part is a topic of the model: a recurring local appearance." : describeWordCharts(),
      " Each is shown with its mean proportion per image.",
    ),
    renderPaginatedList(getRankedConcepts("part"), renderConceptCard, { className, stateKey: "parts", pageSize: 144 }),
  ];
}

/**
 * Render the images that contain the most of `concept`. If the report has maps, only images whose map shows it are
 * listed, because an image without a highlight would appear to consist entirely of it.
 */
function renderExemplarSection(concept) {
  const proportions = getImageProportions(concept);
  const occurrences = getOccurrences(concept.level).get(concept) ?? [];
  const searchText = `See the ${formatCount(proportions.size, "image")} with this ${concept.level}`;
  const searchLink = proportions.size > 0 && createLink(`#images/${concept.level}-${concept.index}`, searchText);
  const heading = createHeadingRow(
    occurrences.length && concept.level === "object" ? "Examples" : "Top images",
    searchLink,
  );
  if (!occurrences.length) {
    if (hasMaps || !proportions.size) return createSection(heading, "It has no visible region on this page's maps.");
    const getCaptions = (image) => getValueCaptions(image, formatPercent(proportions.get(image)));
    const gallery = renderGallery([...proportions.keys()], { getCaptions, pageSize: EXEMPLAR_PAGE_SIZE });
    return createSection(heading, "The percentage is its proportion of the image's tokens.", gallery);
  }
  // An object starts with its exemplars, so that all of its parts are represented.
  const exemplarPreviews = concept.level === "object" ? getExemplars(concept).map(({ preview }) => preview) : [];
  const displayablePreviews = occurrences
    .map(({ preview }) => preview)
    .filter(({ bounds, jpeg }) => jpeg || !bounds || !hasPixels);
  const gallery = renderGallery([...new Set([...exemplarPreviews, ...displayablePreviews])], {
    getCaptions: (image, { map }) => getValueCaptions(image, formatPercent(getConceptArea(map, concept))),
    renderOverlay: (preview) => renderHighlightOverlay(preview, [concept]),
    pageSize: EXEMPLAR_PAGE_SIZE,
  });
  return createSection(heading, "The rest is hatched. The percentage is its fraction of the image's area.", gallery);
}

/** Render the title, statistics and name editor of `concept`. `details` follow the statistics. */
function renderConceptHeader(concept, ...details) {
  const title = createHtml("span", {}, getConceptTitle(concept));
  const mergeNotice = createHtml("div");
  function handleRename() {
    title.textContent = getConceptTitle(concept);
    const canonical = getCanonicalConcept(concept);
    const message = " has the same name, so tables and maps count the two as one.";
    setChildren(mergeNotice, canonical !== concept && createNotice(createConceptLink(canonical), message));
    updateDocumentTitle();
  }
  runAfterRender(handleRename);
  const { level, index, proportion, imageCount } = concept;
  const heading = createHeading(createSwatch(index), title);
  return [
    renderPager(heading, { noun: level, items: getRankedConcepts(level), currentItem: concept, getUrl: getConceptUrl }),
    createHint(
      `Its mean proportion is ${formatProportion(proportion)}, `,
      `and it makes up at least 5% of ${formatCount(imageCount, "image")}. `,
      details,
    ),
    renderNameEditor(renderNameInput(concept, handleRename)),
    mergeNotice,
  ];
}

/** Render the distributions of `concept` over image positions and over classes. */
function renderDistributionSections(concept) {
  const classRows = concept.topClasses.map(([classIndex, value]) => ({
    label: getClassName(classIndex),
    value,
    text: formatProportion(value),
    href: getClassUrl(classIndex),
  }));
  return [
    getOccurrences(concept.level).has(concept) &&
      createSection(
        "Position",
        "Color intensity shows its frequency on this page's maps.",
        renderPositionHeatmap(concept),
      ),
    classRows.length > 0 &&
      createSection("Top classes", "Its mean proportion in each class.", renderBarChart(classRows)),
  ];
}

function renderObjectView(object) {
  const memberParts = getMemberParts(object);
  const hasParts = memberParts.length > 0;
  const details = hasParts
    ? `It consists of ${formatCount(memberParts.length, "part")}.`
    : "No part is assigned to it.";
  return [
    renderConceptHeader(object, details),
    hasParts && renderExemplarSection(object),
    hasParts && createSection("Parts", "Each with its mean proportion per image.", renderPartList(memberParts)),
    createDiv("columns", renderDistributionSections(object)),
  ];
}

function renderPartView(part) {
  return [
    renderConceptHeader(part, "It belongs to ", createConceptLink(objects[part.object]), "."),
    part.isDead && createNotice("Dead: these images hardly use this part. Try fewer ", createCode("--parts"), "."),
    isDuplicatePart(part) &&
      createNotice("Duplicate: its words are nearly those of ", createConceptLink(parts[part.duplicateOf]), "."),
    createDiv(
      "columns",
      hasCrops(part)
        ? createSection("Appearance", "Crops from the images in which it has the largest area.", renderMosaic(part, 4))
        : createSection("Words", describeWordCharts(), renderConceptWords(part)),
      groundTruth &&
        createSection("Matching true part", "A similarity of 1.00 means identical.", renderTruePartCard(part)),
      renderDistributionSections(part),
    ),
    renderSweepSection([part]),
    renderExemplarSection(part),
    part.neighbors.length > 0 &&
      createSection(
        "Nearest parts",
        "By the Bhattacharyya coefficient of their distributions, from 0 (disjoint) to 1 (identical).",
        renderPartCards(part.neighbors, (similarity) => formatNumber(similarity, 2)),
      ),
  ];
}
