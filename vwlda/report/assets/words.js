// Charts of the parts' word distributions, which replace crops when the input has no source images.

const MAX_SWEEP_TABLE_PARTS = 48;

const { wordDistributions } = content; // May be null, in which case only each part's typical words are available.
const groundTruth = wordDistributions?.groundTruth;

/** Render the row of `part` in `heatmap`, from 0 to 255: as a grid if the vocabulary size is square, else as bars. */
function renderWordChart(heatmap, part, label) {
  const intensities = Array.from(getRow(heatmap, part.index));
  const side = wordDistributions.gridSide;
  const attributes = { preserveAspectRatio: "none", role: "img", "aria-label": label };
  if (side) {
    const renderCell = (intensity, word) =>
      intensity > 1 && renderHeatmapCell(word, side, (intensity / 255).toFixed(2));
    const viewBox = `0 0 ${side} ${side}`;
    return createSvg("svg", { class: "word-chart", viewBox, ...attributes }, intensities.map(renderCell));
  }
  const steps = intensities.map((intensity) => `V${255 - intensity}h1`).join("");
  const bars = createSvg("path", { d: `M0 255${steps}V255Z` });
  const viewBox = `0 -20 ${intensities.length} 275`;
  return createSvg("svg", { class: "word-chart histogram", viewBox, ...attributes }, bars);
}

function renderTypicalWords(part) {
  const maxProbability = Math.max(...part.typicalWords.map(([, probability]) => probability), 1e-4);
  const fill = getConceptColor(part);
  const rows = part.typicalWords.map(([word, probability], row) => [
    createSvg("text", { x: 30, y: 12 + 11.5 * row }, String(word)),
    createSvg("rect", {
      x: 34,
      y: 5.5 + 11.5 * row,
      width: 1 + (59 * probability) / maxProbability,
      height: 7.5,
      fill,
    }),
  ]);
  const label = `Typical words of part ${part.index}`;
  return createSvg("svg", { class: "word-chart", viewBox: "0 0 100 100", role: "img", "aria-label": label }, rows);
}

/** Render the words of a part, or of the four largest parts of an object. */
function renderConceptWords(concept) {
  if (concept.level === "object") {
    return renderTileGrid(2, 2, getMemberParts(concept).slice(0, 4).map(renderConceptWords));
  }
  if (!wordDistributions) return renderTypicalWords(concept);
  return renderWordChart(wordDistributions.heatmap, concept, `Word distribution of part ${concept.index}`);
}

function describeWordCharts() {
  if (!wordDistributions) return "The indices of the words that are frequent in a part and rare outside it.";
  const side = wordDistributions.gridSide;
  const vocabularySize = formatNumber(runStats.vocabularySize);
  if (!side) return `Each bar is the probability of one of the ${vocabularySize} words, in index order.`;
  return `The ${vocabularySize} words form a ${side} × ${side} grid, row by row. Color intensity shows probability.`;
}

const hasTruePart = (part) => groundTruth.matchedParts[part.index] !== MISSING_INDEX;

function renderTruePartCard(part) {
  if (!hasTruePart(part)) return createDiv("card", createMutedText("No matching true part"));
  const title = `True part ${groundTruth.matchedParts[part.index]}`;
  const similarity = createSpan("value", formatNumber(groundTruth.similarities[part.index], 2));
  const chart = renderWordChart(groundTruth.heatmap, part, title);
  return createDiv("card ground-truth", chart, createSpan("caption", similarity, title));
}

function renderGroundTruthSection() {
  const renderPair = (part) => createDiv("pair", renderConceptCard(part), renderTruePartCard(part));
  return createSection(
    "Fitted parts and their matching true parts",
    `${describeWordCharts()} The matching is one to one, and a similarity of 1.00 means identical.`,
    renderPaginatedList(parts, renderPair, { className: "pair-grid", stateKey: "pairs" }),
  );
}

/** Render a table with a row per stored Gibbs sweep and a column per part, or null if no sweeps are stored. */
function renderSweepSection(columnParts = parts.slice(0, MAX_SWEEP_TABLE_PARTS)) {
  if (!wordDistributions?.snapshots.length) return null;
  function renderRow(title, heatmap, hasChart = (part) => true) {
    const renderCell = (part) =>
      createHtml("td", {}, hasChart(part) && renderWordChart(heatmap, part, `Part ${part.index}: ${title}`));
    return createHtml("tr", {}, createHtml("th", { scope: "row" }, title), columnParts.map(renderCell));
  }
  const renderSnapshot = ([sweep, heatmap]) => renderRow(sweep ? `Sweep ${formatNumber(sweep)}` : "Start", heatmap);
  const renderHeader = (part) =>
    createHtml("th", { scope: "col" }, createLink(getConceptUrl(part), renderBadge(part, String(part.index))));
  const table = createHtml(
    "table",
    { class: "sweep-table", style: `--columns:${columnParts.length}` },
    createHtml("tr", {}, createHtml("td"), columnParts.map(renderHeader)),
    wordDistributions.snapshots.map(renderSnapshot),
    renderRow("Fitted", wordDistributions.heatmap),
    groundTruth && renderRow("True", groundTruth.heatmap, hasTruePart),
  );
  return createSection("Gibbs sampler snapshots", "The parts after selected sweeps.", createDiv("scroll-x", table));
}
