// The view of the fit's diagnostics: convergence, perplexity, and dead or duplicate parts.

const MODEL_TITLES = { lda: "LDA", bag: "The bag-of-words model" };
const MAX_HIGH_PERPLEXITY_IMAGES = 12;

function describeModel() {
  const { modelName, method, descriptors, trainingImageCount, vocabularySize } = runStats;
  return [
    `${MODEL_TITLES[modelName] ?? `The ${modelName} model`}, fitted`,
    method === "gibbs" && " by Gibbs sampling",
    ` on ${formatCount(trainingImageCount, "image")} with ${formatCount(vocabularySize, "visual word")}`,
    descriptors.length > 0 && ` from ${descriptors.join(" + ")}`,
    ".",
  ];
}

function describePerplexity() {
  const caveat = runStats.isPerplexityHeldOut ? "" : ", so it is optimistic";
  const noun = runStats.isPerplexityHeldOut ? "held-out image" : "training image";
  return [
    "Perplexity measures how well half of an image's tokens are predicted from the other half; lower is better. ",
    `It was computed on ${formatCount(runStats.perplexityImageCount, noun)}${caveat}.`,
  ];
}

function renderTraceSection() {
  const { trace, fitStats } = runStats;
  const description = [
    `The ${fitStats.objective}; higher is better.`,
    trace.length > 1 && ` Each line is a chain; the chains ${fitStats.chains_agree ? "agree" : "do not agree"}.`,
  ];
  return createSection("Trace", description, renderTraceChart(trace));
}

function renderHighPerplexitySection() {
  const ranked = sortDescending([...perplexityByImage.keys()], (image) => perplexityByImage.get(image));
  const description = perplexityByImage.size < runStats.imageCount && [
    `Among the ${formatNumber(perplexityByImage.size)} images scored for this report. `,
    createCode("vwlda score -o"),
    " scores all images.",
  ];
  const options = { getCaptions: (image) => [formatPerplexity(image)], renderOverlay: null };
  const gallery = renderGallery(ranked.slice(0, MAX_HIGH_PERPLEXITY_IMAGES), options);
  return createSection("Images with the highest perplexity", description, gallery);
}

function renderFitView() {
  const { fitStats, perplexity, baselinePerplexity, tokenCount, imageCount, trace } = runStats;
  const flaggedParts = getRankedConcepts("part").filter((part) => listPartFlags(part).length > 0);
  const convergence = fitStats.converged ? "converged" : "not converged";
  return [
    createHeading("Model fit"),
    createHint(describeModel()),
    renderStats([
      [formatNumber(fitStats.iterations), `${pluralizeNoun(fitStats.iterations, "iteration")}; ${convergence}`],
      perplexity !== null && [
        formatNumber(perplexity, 1),
        `perplexity; ${formatNumber(baselinePerplexity, 1)} with one part`,
      ],
      groundTruth && [formatPercent(groundTruth.tokenAccuracy, 1), "of tokens assigned to their true part"],
      [formatNumber(tokenCount / imageCount), "tokens per image"],
      [formatNumber(flaggedParts.length), "dead or duplicate parts"],
    ]),
    perplexity !== null && createHint(describePerplexity()),
    trace[0]?.length > 1 && renderTraceSection(),
    renderSweepSection(),
    perplexityByImage.size > 0 && renderHighPerplexitySection(),
    flaggedParts.length > 0 && createSection("Dead and duplicate parts", null, renderPartList(flaggedParts)),
  ];
}
