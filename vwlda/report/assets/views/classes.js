// The views of all classes with their confusion matrix, of one class, and of one cell of the confusion matrix.

const MISCLASSIFIED_PAGE_SIZE = 24;
const MAX_LISTED_PREDICTIONS = 10;

/** Render a bar for each class: its accuracy if the report has a test set, and otherwise its size. */
function renderClassList(hasAccuracy) {
  const rows = classes.map(({ name, size, accuracy }, classIndex) => {
    const row = { label: name, href: getClassUrl(classIndex) };
    if (!hasAccuracy) return { ...row, value: size, text: formatNumber(size) };
    return { ...row, value: accuracy ?? 0, text: accuracy === null ? "–" : formatPercent(accuracy) };
  });
  const heading = createSubheading(hasAccuracy ? "Accuracy by class" : "Images by class");
  return createHtml("section", { class: "class-list" }, heading, renderBarChart(rows, hasAccuracy ? 1 : undefined));
}

function renderConfusionSection() {
  const matrixClasses = selectMatrixClasses();
  const description = [
    "Rows are labels, and columns are predictions. Click a cell to see its images.",
    matrixClasses.length < classes.length && ` Only the ${matrixClasses.length} most confused classes are shown.`,
  ];
  return createSection("Confusion matrix", description, renderConfusionMatrix(matrixClasses));
}

function renderMisclassifiedSection() {
  const misclassified = getTestImages().filter((image) => getPrediction(image) !== getLabel(image));
  return createSection(
    `Misclassified images (${formatNumber(misclassified.length)})`,
    misclassified.length ? "By descending confidence. Label errors tend to be among the first." : "There are none.",
    renderGallery(misclassified, { pageSize: MISCLASSIFIED_PAGE_SIZE, renderOverlay: null }),
  );
}

function renderClassesView() {
  const { accuracy, meanClassAccuracy, partsOnlyAccuracy, testImageCount } = runStats;
  const hasAccuracy = accuracy !== null;
  return [
    createHeading(formatCount(classes.length, "class", "classes")),
    hasAccuracy
      ? renderStats([
          [formatPercent(accuracy, 1), `accuracy on ${formatCount(testImageCount, "test image")}`],
          [formatPercent(meanClassAccuracy, 1), "mean per-class accuracy"],
          partsOnlyAccuracy !== null && [formatPercent(partsOnlyAccuracy, 1), "accuracy from the parts alone"],
        ])
      : createHint("Accuracy is unavailable: it needs a classifier, and labelled images outside its training set."),
    createDiv("flex-wrap", hasAccuracy && renderConfusionSection(), renderClassList(hasAccuracy)),
    hasAccuracy && renderMisclassifiedSection(),
  ];
}

/** Render the row of `classIndex` in the confusion matrix as a bar chart, or null if that row is empty. */
function renderClassPredictions(classIndex) {
  const rows = [...confusionCells.entries()]
    .filter(([, { label }]) => label === classIndex)
    .slice(0, MAX_LISTED_PREDICTIONS)
    .map(([cellIndex, { predicted, count }]) => ({
      label: getClassName(predicted),
      value: count,
      text: formatNumber(count),
      href: `#cell/${cellIndex}`,
    }));
  return rows.length ? createSection("Predictions", "For the test images of this class.", renderBarChart(rows)) : null;
}

function renderLayoutSections(ellipses) {
  const levels = Object.keys(conceptsByLevel).filter((level) => ellipses.some((ellipse) => ellipse[0] === level));
  return levels.map((level) =>
    createSection(
      `Spatial layout of ${level}s`,
      `Each ellipse spans one standard deviation around the mean position of its ${level}. Click one to open it.`,
      renderEllipseChart(ellipses, level),
    ),
  );
}

function renderClassView(classIndex) {
  const { name, size, testCount, accuracy, ellipses, topParts } = classes[classIndex];
  const members = allImages.filter((image) => getLabel(image) === classIndex);
  const predictedMembers = allImages.filter((image) => !hasLabel(image) && getPrediction(image) === classIndex);
  const items = listIndices(classes.length);
  const description = "By mean proportion in the images of this class.";
  return [
    renderPager(createHeading(name), { noun: "class", items, currentItem: classIndex, getUrl: getClassUrl }),
    createHint(
      `${formatCount(size, "image")}.`,
      accuracy !== null && ` Accuracy is ${formatPercent(accuracy, 1)} on ${formatCount(testCount, "test image")}.`,
    ),
    createDiv(
      "columns",
      renderClassPredictions(classIndex),
      primaryLevel === "object" &&
        size > 0 &&
        createSection("Top objects", description, renderConceptBars(getCategoryConcepts(classes[classIndex]))),
      renderLayoutSections(ellipses),
    ),
    size > 0 && createSection("Top parts", description, renderPartCards(topParts, formatProportion)),
    members.length > 0 &&
      createSection(createHeadingRow("Images", renderOverlaySelector()), null, renderGallery(members)),
    predictedMembers.length > 0 &&
      createSection(
        "Unlabelled images predicted as this class",
        "By descending confidence.",
        renderGallery(sortDescending(predictedMembers, getConfidence), { stateKey: "predicted" }),
      ),
  ];
}

function renderCellView(cellIndex) {
  const { label, predicted, count } = confusionCells[cellIndex];
  const members = getTestImages().filter((image) => getLabel(image) === label && getPrediction(image) === predicted);
  function renderOutcome() {
    if (predicted === label) return ", classified correctly";
    if (predicted === MISSING_INDEX) return ", with no prediction";
    return [" classified as ", createClassLink(predicted)];
  }
  return [
    createHeadingRow(createHeading(createClassLink(label), renderOutcome()), renderOverlaySelector()),
    createHint(
      `${formatNumber(count)} of the class's ${formatCount(classes[label].testCount, "test image")}, `,
      "by descending confidence.",
      members.length < count && ` This page lists ${formatNumber(members.length)} of them.`,
    ),
    renderGallery(members),
  ];
}
