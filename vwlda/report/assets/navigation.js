// Routing of URL fragments such as #part/3, the state of history entries, search input, keyboard shortcuts and startup.

const MAX_STORED_VIEW_STATES = 60;
const VIEW_STATES_KEY = `vwlda view states ${location.pathname} ${content.modelTags.object} ${allImages.length}`;

/** Parse `text` as an index into `items`. Return undefined if it is not one. */
const parseIndex = (text, items) => (/^\d+$/.test(text) && Number(text) < items.length ? Number(text) : undefined);

/** Parse `text` as an image ID, which may be percent-encoded, or else as an image index. */
function parseImage(text) {
  let id = text;
  try {
    id = decodeURIComponent(text);
  } catch {
    // A typed ID may contain a literal "%".
  }
  return getImagesById().get(id) ?? getImagesById().get(text) ?? parseIndex(text, allImages);
}

// For the fragment #NAME/ARGUMENT, `parseArgument` returns the argument of `renderView`, or undefined if it is invalid.
const ROUTES = new Map(
  Object.entries({
    overview: { tab: "overview", renderView: renderOverview },
    objects: { tab: "objects", renderView: renderObjectsView },
    object: {
      tab: "objects",
      renderView: renderObjectView,
      parseArgument: (text) => objects[parseIndex(text, objects)],
    },
    parts: { tab: "parts", renderView: renderPartsView },
    part: { tab: "parts", renderView: renderPartView, parseArgument: (text) => parts[parseIndex(text, parts)] },
    groups: { tab: "groups", renderView: renderClustersView },
    group: { tab: "groups", renderView: renderClusterView, parseArgument: (text) => parseIndex(text, clusters) },
    map: hasLayout ? { tab: "map", renderView: renderMapView } : null,
    checks: { tab: "checks", renderView: renderChecksView },
    odd: { tab: "checks", renderView: renderOutliersView },
    copies: { tab: "checks", renderView: () => renderCheckView(DUPLICATE_CHECK) },
    doubted: { tab: "checks", renderView: () => renderCheckView(LABEL_ERROR_CHECK) },
    images: { tab: "images", renderView: renderImagesView, parseArgument: (text) => text },
    image: { tab: "images", renderView: renderImageView, parseArgument: parseImage },
    classes: { tab: "classes", renderView: renderClassesView },
    class: { tab: "classes", renderView: renderClassView, parseArgument: (text) => parseIndex(text, classes) },
    cell: { tab: "classes", renderView: renderCellView, parseArgument: (text) => parseIndex(text, confusionCells) },
    fit: { tab: "fit", renderView: renderFitView },
  }),
);

// The title of each tab, or a falsy value if this report has nothing to show under it.
const TAB_TITLES = {
  overview: "Overview",
  objects: shouldListObjects && "Objects",
  parts: "Parts",
  groups: hasClusters && "Clusters",
  map: hasLayout && "Map",
  checks: images.anomalyScore && "Checks",
  images: "Images",
  classes: classes.length > 0 && "Classes",
  fit: "Fit",
};

const mainElement = document.querySelector("main");
const searchInput = document.querySelector("[type=search]");

// Each history entry has a view state, keyed by `history.state.key` and kept in sessionStorage across reloads:
//
//   scrollTop, focusedLinkIndex   The scroll position, and the index of the link through which the view was left.
//   query, listLengths, camera    The search text, the rendered length of each paginated list, and the map's camera.
//   overlay, mapLevel, colorBy    The radio groups' values, which new entries inherit.
//   imageSequence, title, url     The list from which an image was opened, and the view that holds that list.
//   parentKey                     In an image view, the key of the state that has its `imageSequence`.
const viewStates = new Map(Object.entries(readStorage("sessionStorage", VIEW_STATES_KEY)));
let viewState = { overlay: "none" };
let pendingViewState = {}; // Initial values for the next new history entry.
const afterRenderCallbacks = [];

/** Run `callback` once the view that is being rendered is in the document. */
const runAfterRender = (callback) => afterRenderCallbacks.push(callback);
const getHeadingText = () => mainElement.querySelector("h1").textContent;
const updateDocumentTitle = () => (document.title = `${getHeadingText()} · ${content.title}`);

/** Make the image view that opens next page through `imageSequence`, and link back to the current view. */
function setImageSequence(imageSequence) {
  Object.assign(viewState, { imageSequence, title: getHeadingText(), url: location.hash || "#overview" });
  pendingViewState = { parentKey: history.state.key };
}

/** Return the state of the view from whose list `image` was opened, or null. */
function getParentViewState(image) {
  const parentState = viewStates.get(viewState.parentKey);
  return parentState?.imageSequence?.includes(image) ? parentState : null;
}

const renderNotFoundView = () => [
  createHeading("No such page"),
  createNotice(
    "This report has no view at ",
    createCode(location.hash),
    ". The link may belong to another report. Search above, or go to the ",
    createLink("#overview", "overview"),
    ".",
  ),
];

function renderCurrentRoute() {
  const [, name, argumentText = ""] = location.hash.match(/^#?([^/]*)(?:\/(.*))?$/s);
  const route = ROUTES.get(name || "overview");
  const argument = route?.parseArgument?.(argumentText);
  const isValid = Boolean(route) && (route.parseArgument ? argument !== undefined : !argumentText);
  mainElement.dataset.address = location.hash; // Tests and benchmarks wait for this attribute.
  document.getElementById("missing-files").hidden = true;
  setChildren(mainElement, isValid ? route.renderView(argument) : renderNotFoundView());
  for (const tab of document.querySelectorAll("nav a")) {
    tab.setAttribute("aria-current", String(isValid && tab.hash === `#${route.tab}`));
  }
  for (const callback of afterRenderCallbacks.splice(0)) callback();
  const query = viewState.query ?? "";
  if (searchInput.value !== query) searchInput.value = query;
  updateDocumentTitle();
}

/** Render the current view again at the same scroll position, and focus the element at `focusSelector`, if any. */
function refreshView(focusSelector = null) {
  const scrollTop = scrollY;
  renderCurrentRoute();
  if (focusSelector) mainElement.querySelector(focusSelector).focus({ preventScroll: true });
  scrollTo(0, scrollTop);
}

/** Restore or create the view state of the current history entry, and render its view. */
function handleNavigation() {
  viewState.scrollTop = scrollY;
  if (!history.state?.key) history.replaceState({ key: Math.random().toString(36) }, "");
  const { key } = history.state;
  const { overlay, colorBy } = viewState;
  // Only large rasters offer "none" as a map level, so it is not inherited.
  const mapLevel = viewState.mapLevel === "none" ? undefined : viewState.mapLevel;
  viewState = viewStates.get(key) ?? { overlay, mapLevel, colorBy, listLengths: {}, ...pendingViewState };
  pendingViewState = {};
  // Reinsertion keeps the Map in least-recently-used order.
  viewStates.delete(key);
  viewStates.set(key, viewState);
  renderCurrentRoute();
  const isTypingQuery = viewState.query && document.activeElement === searchInput;
  if (!isTypingQuery) {
    const target = mainElement.querySelectorAll("a")[viewState.focusedLinkIndex] ?? mainElement.querySelector("h1");
    target.focus({ preventScroll: true });
  }
  scrollTo(0, viewState.scrollTop ?? 0);
}

function saveViewStates() {
  viewState.scrollTop = scrollY;
  writeStorage("sessionStorage", VIEW_STATES_KEY, Object.fromEntries([...viewStates].slice(-MAX_STORED_VIEW_STATES)));
}

function handleLinkClick(event) {
  const link = event.target.closest("a");
  if (!link) return;
  if (link.hash && link.hash === location.hash) {
    // A link to the current fragment creates no history entry, but it should still clear the search.
    event.preventDefault();
    delete viewState.query;
    renderCurrentRoute();
    scrollTo(0, 0);
    return;
  }
  viewState.focusedLinkIndex = [...mainElement.querySelectorAll("a")].indexOf(link);
  if (link.matches("[rel=prev], [rel=next]")) pendingViewState = { parentKey: viewState.parentKey };
  if (link.matches("[rel=up]")) pendingViewState = structuredClone(viewStates.get(viewState.parentKey) ?? {});
}

function handleSearchInput() {
  if (location.hash.startsWith("#images")) {
    Object.assign(viewState, { query: searchInput.value, listLengths: {} });
    renderCurrentRoute();
    scrollTo(0, 0);
  } else {
    pendingViewState = { query: searchInput.value };
    history.pushState(null, "", "#images");
    handleNavigation();
  }
}

function findNextOverlayOption() {
  const options = [...mainElement.querySelectorAll("[data-state-key=overlay] input, [data-state-key=mapLevel] input")];
  return options[(options.findIndex(({ checked }) => checked) + 1) % options.length];
}

// By lowercase key, a function that finds the element that the shortcut activates.
const SHORTCUT_TARGETS = {
  arrowleft: () => mainElement.querySelector("[rel=prev]"),
  arrowright: () => mainElement.querySelector("[rel=next]"),
  escape: () => mainElement.querySelector("[rel=up]") ?? document.querySelector("nav [aria-current=true]"),
  m: findNextOverlayOption,
  "/": () => searchInput,
};

function handleKeyDown(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input:not([type=radio])")) {
    // Escape leaves a text field, and Enter moves from the search field to the first result.
    const focusSelector = { Escape: "h1", Enter: event.target === searchInput && ".card" }[event.key];
    if (!focusSelector) return;
    event.preventDefault();
    mainElement.querySelector(focusSelector)?.focus();
    return;
  }
  const target = SHORTCUT_TARGETS[event.key.toLowerCase()]?.();
  if (!target) return;
  event.preventDefault();
  if (target === searchInput) {
    searchInput.focus();
    searchInput.select();
  } else {
    target.click();
  }
}

/** Dim all other concepts in the linked maps and bar charts that show the concept under the pointer or the focus. */
function updateLinkedHighlight(event) {
  const key = event.target.closest?.(".linked-highlight [data-concept]")?.dataset.concept;
  const figureSelector = ".linked-highlight :is(.panel > .preview-box, .bar-chart), .ellipse-chart";
  for (const figure of mainElement.querySelectorAll(figureSelector)) {
    const elements = [...figure.querySelectorAll("[data-concept]:not(.tile-grid *)")];
    const hasConcept = elements.some(({ dataset }) => dataset.concept === key);
    for (const element of elements) element.classList.toggle("dimmed", hasConcept && element.dataset.concept !== key);
  }
}

function initializePage() {
  // Cards take the median aspect ratio, so that most images fill them.
  const aspectRatios = Float32Array.from(allImages, (image) => getAspectRatio({ image })).sort();
  mainElement.style.setProperty("--box-aspect", String(clamp(aspectRatios[aspectRatios.length >> 1], 0.75, 2)));
  const tabs = Object.entries(TAB_TITLES).map(([name, title]) => title && createLink(`#${name}`, title));
  setChildren(document.querySelector("nav"), tabs);
  setChildren(document.querySelector("#missing-files code"), `${sourceFiles.relativePathParts?.join("/") || "."}/`);
  history.scrollRestoration = "manual";
  addEventListener("popstate", handleNavigation);
  addEventListener("pagehide", saveViewStates);
  searchInput.addEventListener("input", handleSearchInput);
  document.addEventListener("click", handleLinkClick);
  document.addEventListener("keydown", handleKeyDown);
  document.addEventListener("pointerover", updateLinkedHighlight);
  document.addEventListener("focusin", updateLinkedHighlight);
  handleNavigation();
}

initializePage();
