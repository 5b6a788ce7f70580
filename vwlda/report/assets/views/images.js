// The views that list images: all images, search results, and clusters.

const MAX_SEARCH_CARDS = 16;
const MAX_CLUSTER_CLASSES = 8;
const MAX_CATEGORY_CONCEPTS = 6;

/** Return the normalized ID, label and split of each image. */
const getSearchTexts = memoize(() =>
  allImages.map((image) =>
    normalizeText(`${getImageId(image)} ${getLabelName(image)} ${getCategory(images.split, image)}`),
  ),
);

/**
 * Return the concepts, clusters, classes and images that match `text`, and each image's largest proportion of a
 * matching concept. "part 44", "object 2", "cluster 3" and "group 3" select by index. Other text is matched against
 * names, paths, labels and splits.
 */
function searchReport(text) {
  const query = normalizeText(text.trim());
  const [, keyword, digits] = query.match(/^(object|part|cluster|group)[ _-]?(\d+)$/) ?? [];
  const index = Number(digits);
  const hasMatchingName = (concept) =>
    normalizeText([concept.name, ...listPartFlags(concept)].join(" ")).includes(query);
  const concepts = allConcepts.filter(
    (concept) => (concept.level === keyword && concept.index === index) || hasMatchingName(concept),
  );
  const clusterIndices = ["cluster", "group"].includes(keyword) && index < clusters.length ? [index] : [];
  const proportions = new Map();
  for (const [image, proportion] of concepts.flatMap((concept) => [...getImageProportions(concept)])) {
    proportions.set(image, Math.max(proportion, proportions.get(image) ?? 0));
  }

  // A pasted path may be absolute, quoted or written with backslashes, so every suffix of it is tried as an ID.
  const path = query.replaceAll("\\", "/").replace(/^"|"$/g, "");
  const pathSuffixes = new Set(path.split("/").map((_, start, components) => components.slice(start).join("/")));
  const terms = keyword ? [query] : path.split(/\s+/);
  const isTextMatch = (searchText) => searchText.includes(query) || terms.every((term) => searchText.includes(term));
  const imageMatches = [
    ...allImages.filter((image) => pathSuffixes.has(normalizeText(getImageId(image)))),
    ...clusterIndices.flatMap((cluster) => getClusterMembers(cluster)),
    ...sortDescending([...proportions.keys()], (image) => proportions.get(image)),
    ...allImages.filter((image) => isTextMatch(getSearchTexts()[image])),
  ];
  return {
    proportions,
    concepts: [...new Set([...concepts, ...allConcepts.filter((concept) => String(concept.index) === query)])],
    clusters: clusterIndices,
    classes: listIndices(classes.length).filter((classIndex) =>
      normalizeText(getClassName(classIndex)).includes(query),
    ),
    images: [...new Set(imageMatches)],
  };
}

function renderSearchResults(query) {
  const matches = searchReport(query);
  const getCaptions = (image) => [
    matches.proportions.has(image) && `${formatPercent(matches.proportions.get(image))} of its tokens`,
    ...getPredictionCaptions(image),
  ];
  const cards = [
    ...matches.concepts.slice(0, MAX_SEARCH_CARDS).map((concept) => renderConceptCard(concept)),
    ...matches.clusters.map(renderClusterCard),
  ];
  const classLinks = matches.classes.slice(0, MAX_SEARCH_CARDS).map(createClassLink);
  const heading = createHeading(`${formatCount(matches.images.length, "image")} for “${query}”`);
  return [
    createHeadingRow(heading, matches.images.length > 0 && renderOverlaySelector()),
    classLinks.length > 0 && createHint("Classes: ", joinChildren(classLinks, ", ")),
    cards.length > 0 && createDiv("cards search-results", cards),
    matches.images.length + cards.length === 0 &&
      createHint("No matches. Try a file name, class, split, part name, or an index such as “part 4” or “cluster 2”."),
    renderGallery(matches.images, { getCaptions }),
  ];
}

/** Render all images, or the results of the current search. `routeQuery` is the initial query, such as "part-3". */
function renderImagesView(routeQuery) {
  viewState.query ??= routeQuery.replace("-", " ");
  const query = viewState.query.trim();
  if (query) return renderSearchResults(query);
  const hasMissingMaps = viewState.overlay !== "none" && allImages.some((image) => !getPreview(image).map);
  return [
    createHeadingRow(createHeading(formatCount(allImages.length, "image")), renderOverlaySelector()),
    hasMissingMaps && createHint("The page holds maps for only some of the images."),
    renderGallery(allImages),
  ];
}

const renderClustersView = () => [
  createHeading(formatCount(clusters.length, "cluster")),
  createHint(
    [
      "Sets of similar images, found without labels (the column ",
      createCode("group"),
      " of ",
      createCode("vwlda group"),
    ],
    "). Each cluster is shown with its most central images and its size.",
  ),
  renderPaginatedList(listIndices(clusters.length), renderClusterCard, {
    className: "cards large",
    stateKey: "clusters",
  }),
];

/** Return the largest [concept, mean proportion] pairs at the primary level of `category`, a cluster or a class. */
const getCategoryConcepts = (category) =>
  resolveConcepts(primaryLevel, selectTopConcepts(category, primaryLevel).slice(0, MAX_CATEGORY_CONCEPTS));

function renderClusterView(cluster) {
  const classEntries = computeClassFractions(cluster)
    .slice(0, MAX_CLUSTER_CLASSES)
    .filter(([, fraction]) => fraction >= 0.01)
    .map(([classIndex, fraction]) => [createClassLink(classIndex), ` ${formatPercent(fraction)}`]);
  const chips = getCategoryConcepts(clusters[cluster]).map(([concept, proportion]) => {
    const children = [renderConceptLabel(concept), createMutedText(` ${formatPercent(proportion)}`)];
    return createHtml("a", { class: "chip", href: getConceptUrl(concept) }, children);
  });
  const heading = createHeading(createSwatch(cluster), getClusterTitle(cluster));
  const items = listIndices(clusters.length);
  const galleryTitle = `${formatCount(clusters[cluster].size, "image")}, the most central first`;
  return [
    renderPager(heading, { noun: "cluster", items, currentItem: cluster, getUrl: getClusterUrl }),
    classEntries.length > 0 && createHint("Labels: ", joinChildren(classEntries, ", ")),
    createHint("Composition: ", chips),
    createSection(
      createHeadingRow(galleryTitle, renderOverlaySelector()),
      null,
      renderGallery(getClusterMembers(cluster)),
    ),
  ];
}
