// Charts: the positions of concepts in the image, the confusion matrix, and the trace of the fit's objective.

const POSITION_GRID_SIDE = 12;
const MAX_MATRIX_CLASSES = 30;
const MIN_MATRIX_CELL_PIXELS = 16;
const MAX_COLUMN_NAME_LENGTH = 20; // If any class name is longer, the columns of the confusion matrix are numbered.

const getContentWidth = () => document.querySelector("main").clientWidth - 32;

/** Render cell `index`, in row-major order, of a heatmap with `side` columns. */
const renderHeatmapCell = (index, side, opacity) =>
  createSvg("rect", { x: index % side, y: Math.floor(index / side), width: 1, height: 1, "fill-opacity": opacity });

function renderPositionHeatmap(concept) {
  const side = POSITION_GRID_SIDE;
  const counts = computePositionHistogram(concept, side);
  const maxCount = Math.max(...counts, 1);
  return createSvg(
    "svg",
    { class: "position-heatmap", viewBox: `0 0 ${side} ${side}`, role: "img", "aria-label": "Position in the image" },
    Array.from(counts, (count, index) => renderHeatmapCell(index, side, count / maxCount)),
  );
}

/** Render the Gaussians of `level` among one class's `ellipses`, whose format is that of `_serialize_ellipse`. */
function renderEllipseChart(ellipses, level) {
  // The order is reversed so that the first ellipse is painted on top.
  const levelEllipses = ellipses.filter(([ellipseLevel]) => ellipseLevel === level).reverse();
  const maxWeight = Math.max(...levelEllipses.map(([, , weight]) => weight));
  const shapes = [];
  const labels = [];
  for (const [, index, weight, x, y, sigma1, sigma2, angle] of levelEllipses) {
    const concept = conceptsByLevel[level][index];
    const shape = createSvg("ellipse", {
      rx: 100 * sigma1,
      ry: 100 * sigma2,
      transform: `translate(${100 * x} ${100 * y}) rotate(${angle})`,
      color: getConceptColor(concept),
      "fill-opacity": 0.05 + (0.3 * weight) / maxWeight,
      "data-concept": concept.key,
    });
    shapes.push(createShapeLink(concept, `${getConceptTitle(concept)}, ${formatPercent(weight)}`, shape));
    labels.push(renderPositionedBadge(concept, 100 * x, 100 * y));
  }
  const attributes = { viewBox: "0 0 100 100", role: "img", "aria-label": `Positions of the ${level}s in the image` };
  return createDiv("ellipse-chart linked-highlight", createSvg("svg", attributes, shapes), labels);
}

/** Return the sorted indices of the classes that are involved in the most errors, as many as the matrix can show. */
function selectMatrixClasses() {
  const errorCounts = classes.map(() => 0);
  for (const { label, predicted, count } of confusionCells.filter((cell) => cell.label !== cell.predicted)) {
    errorCounts[label] += count;
    if (predicted !== MISSING_INDEX) errorCounts[predicted] += count;
  }
  const maxCount = Math.min(MAX_MATRIX_CLASSES, Math.floor(getContentWidth() / MIN_MATRIX_CELL_PIXELS));
  const ranked = sortDescending(listIndices(classes.length), (classIndex) => errorCounts[classIndex]);
  return ranked.slice(0, maxCount).sort((a, b) => a - b);
}

function renderConfusionMatrix(rowClasses) {
  const hasMissingPredictions = confusionCells.some(({ predicted }) => predicted === MISSING_INDEX);
  const columnClasses = hasMissingPredictions ? [...rowClasses, MISSING_INDEX] : rowClasses;
  const cellIndices = new Map(confusionCells.map(({ label, predicted }, index) => [`${label}/${predicted}`, index]));
  const isNumbered = rowClasses.some((classIndex) => getClassName(classIndex).length > MAX_COLUMN_NAME_LENGTH);
  function renderCell(label, predicted) {
    const cellIndex = cellIndices.get(`${label}/${predicted}`);
    if (cellIndex === undefined) return createHtml("td");
    const { count } = confusionCells[cellIndex];
    const title = `${formatCount(count, "image")} of ${getClassName(label)} classified as ${getClassName(predicted)}`;
    const style = `--intensity:${Math.sqrt(count / classes[label].testCount)};--digits:${String(count).length}`;
    const link = createHtml("a", { href: `#cell/${cellIndex}`, title, "aria-label": title, style }, String(count));
    return createHtml("td", { class: label === predicted ? "correct" : "incorrect" }, link);
  }
  function renderColumnHeader(classIndex, column) {
    const name = getClassName(classIndex);
    const header = isNumbered && classIndex !== MISSING_INDEX ? String(column + 1) : createHtml("span", {}, name);
    return createHtml("th", { scope: "col", title: name }, header);
  }
  function renderRow(label, row) {
    const header = [isNumbered && createMutedText(`${row + 1}. `), createClassLink(label)];
    const cells = columnClasses.map((predicted) => renderCell(label, predicted));
    return createHtml("tr", {}, createHtml("th", { scope: "row" }, header), cells);
  }
  return createHtml(
    "table",
    { class: "confusion-matrix", style: `--columns:${columnClasses.length}` },
    createHtml("tr", {}, createHtml("td", { class: "corner" }), columnClasses.map(renderColumnHeader)),
    rowClasses.map(renderRow),
  );
}

/** Render a line chart of `chains`, each of which is an array of [iteration, objective] pairs. */
function renderTraceChart(chains) {
  const width = Math.min(720, getContentWidth());
  const axes = { left: 70, right: width - 14, top: 12, bottom: 220 };
  const lastIteration = Math.max(...chains.flat().map(([iteration]) => iteration));
  const values = chains.flat().map(([, value]) => value);
  const minValue = Math.min(...values);
  const maxValue = Math.max(...values);
  const valueRange = maxValue - minValue || 1;
  const toX = (iteration) => axes.left + ((axes.right - axes.left) * (iteration - 1)) / (lastIteration - 1 || 1);
  const toY = (value) => axes.bottom - ((axes.bottom - axes.top) * (value - minValue)) / valueRange;
  // The tick labels get enough significant digits to differ from each other.
  const digits = Math.min(8, 2 + Math.ceil(Math.log10(Math.abs(minValue) / valueRange + 1)));
  const tickFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: digits });
  const yTicks = [minValue, (minValue + maxValue) / 2, maxValue].map((value) => [
    createSvg("line", { x1: axes.left, x2: axes.right, y1: toY(value), y2: toY(value) }),
    createSvg("text", { x: axes.left - 8, y: toY(value) + 4, "text-anchor": "end" }, tickFormat.format(value)),
  ]);
  const xLabels = [
    [toX(1), "1"],
    [(axes.left + axes.right) / 2, "iteration"],
    [toX(lastIteration), formatNumber(lastIteration)],
  ].map(([x, text]) => createSvg("text", { x, y: axes.bottom + 20, "text-anchor": "middle" }, text));
  const lines = chains.map((chain) =>
    createSvg("polyline", { points: chain.map(([iteration, value]) => [toX(iteration), toY(value)]).join(" ") }),
  );
  const label = `The ${runStats.fitStats.objective} by iteration`;
  const attributes = { class: "trace-chart", width, viewBox: `0 0 ${width} 248`, role: "img", "aria-label": label };
  return createSvg("svg", attributes, yTicks, xLabels, lines);
}
