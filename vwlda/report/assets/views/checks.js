// The views of the results of `vwlda check`: outliers, near-duplicates and suspected label errors.

// By the value of the `odd_in` column, which names the largest component of the anomaly score.
const ANOMALY_DESCRIPTIONS = {
  look: "anomalous global appearance",
  words: "anomalous content",
  spot: "anomalous local region",
};
const MAX_BORDERLINE_IMAGES = 18;

const getAnomalyScore = (image) => images.anomalyScore[image] / PERCENT_SCALE;
const isOutlier = (image) => Boolean(images.anomalyScore) && getAnomalyScore(image) > 1;
const isLabelError = (image) => images.labelErrorScore?.[image] > 0;
const describeAnomaly = (image) => ANOMALY_DESCRIPTIONS[getCategory(images.anomalyComponent, image)];
const rankByAnomalyScore = memoize(() => (images.anomalyScore ? sortDescending(allImages, getAnomalyScore) : []));

/** Return a Map from each near-duplicate set's ID to its images. */
const getDuplicateSets = memoize(() => {
  const duplicates = allImages.filter((image) => images.duplicateSet?.[image] >= 0);
  return groupBy(duplicates, (image) => images.duplicateSet[image]);
});

/** Return one caption line with the directory and split of `image`. */
const getSourceCaptions = (image) => [
  [getCategory(images.directory, image), createMutedText(` ${getCategory(images.split, image)}`)],
];

/** Render a circle at the peak of an outlier's anomaly map. Return null for other images. */
function renderAnomalyMarker({ image }) {
  if (!isOutlier(image) || !images.anomalyPeak) return null;
  const [x, y] = getRow(images.anomalyPeak, image);
  return createHtml("span", { class: "anomaly-marker", style: `left:${x}%;top:${y}%` });
}

function renderOutlierGallery(outliers, stateKey = "outliers") {
  const getCaptions = (image) => [`${formatNumber(getAnomalyScore(image), 1)}: ${describeAnomaly(image)}`];
  return renderGallery(outliers, { getCaptions, renderOverlay: renderAnomalyMarker, stateKey });
}

function renderLabelErrorGallery(suspectedImages) {
  const getCaptions = (image) => [
    `Labelled ${getLabelName(image)}`,
    createWarning(`Suggested: ${getClassName(images.suggestedLabel[image])}`),
  ];
  return renderGallery(suspectedImages, { getCaptions, renderOverlay: null, stateKey: "label errors" });
}

function renderDuplicateSets(duplicateSets) {
  function renderSet(members) {
    const hasMixedValues = (getValue) => new Set(members.map(getValue)).size > 1;
    const options = { className: "pair", stateKey: `duplicates of ${members[0]}`, pageSize: 4 };
    return createDiv(
      "duplicate-set",
      renderGallery(members, { ...options, getCaptions: getSourceCaptions, renderOverlay: null }),
      hasMixedValues(getLabel) && createWarning("Their labels differ. "),
      hasMixedValues((image) => images.split.codes[image]) && createWarning("They are in different splits."),
    );
  }
  return renderPaginatedList(duplicateSets, renderSet, { className: "duplicate-sets", stateKey: "sets", pageSize: 30 });
}

// A check's `getFindings` ranks its findings, of which a summary shows the first `summaryCount`.
const OUTLIER_CHECK = {
  url: "#odd",
  title: "Outliers",
  noun: "outlier",
  renderDescription: () => [
    [
      "Images that differ from the training images: their anomaly score (column ",
      createCode("oddness"),
      ") is above 1.",
    ],
    " Expect about 1% of normal images here. A circle marks the most anomalous region.",
  ],
  emptyMessage: "No image is an outlier.",
  getFindings: memoize(() => rankByAnomalyScore().filter(isOutlier)),
  renderFindings: renderOutlierGallery,
  summaryCount: 6,
};
const DUPLICATE_CHECK = {
  url: "#copies",
  title: "Near-duplicates",
  noun: "near-duplicate set",
  renderDescription: () => [
    ["Sets of identical or nearly identical images (column ", createCode("copies"), "), "],
    "such as re-encoded or resized files and burst shots.",
  ],
  emptyMessage: "No image has a near-duplicate.",
  getFindings: memoize(() => sortDescending([...getDuplicateSets().values()], (members) => members.length)),
  renderFindings: renderDuplicateSets,
  summaryCount: 3,
};
const LABEL_ERROR_CHECK = {
  url: "#doubted",
  title: "Suspected label errors",
  noun: "suspected label error",
  renderDescription: () => [
    "The classifier and the image's neighbors favor another class. ",
    ["The images are sorted by descending label error score (column ", createCode("doubt"), ")."],
  ],
  emptyMessage: "No label error is suspected.",
  getFindings: memoize(() => sortDescending(allImages.filter(isLabelError), (image) => images.labelErrorScore[image])),
  renderFindings: renderLabelErrorGallery,
  summaryCount: 6,
};
const CHECKS = [OUTLIER_CHECK, DUPLICATE_CHECK, ...(hasLabelledImages ? [LABEL_ERROR_CHECK] : [])];

const describeCheck = (check) => (check.getFindings().length ? check.renderDescription() : check.emptyMessage);

function renderCheckSummary(check) {
  const findings = check.getFindings();
  const link =
    findings.length > check.summaryCount
      ? createSeeAllLink(check.url, findings.length)
      : check === OUTLIER_CHECK && createLink(check.url, "See the next highest scores");
  const summary = check.renderFindings(findings.slice(0, check.summaryCount));
  return createSection(createHeadingRow(check.title, link), describeCheck(check), summary);
}

const renderChecksView = () => [
  createHeading("Checks"),
  createHint("Possible data quality problems. ", createCode("vwlda check"), " writes the same results as a table."),
  CHECKS.map(renderCheckSummary),
];

const renderCheckView = (check) => [
  createHeading(`${check.title} (${formatNumber(check.getFindings().length)})`),
  createHint(describeCheck(check)),
  check.renderFindings(check.getFindings()),
];

function renderOutliersView() {
  const inliers = rankByAnomalyScore().filter((image) => !isOutlier(image));
  return [
    renderCheckView(OUTLIER_CHECK),
    inliers.length > 0 &&
      createSection(
        "Next highest anomaly scores",
        "These images are not outliers.",
        renderOutlierGallery(inliers.slice(0, MAX_BORDERLINE_IMAGES), "inliers"),
      ),
  ];
}
