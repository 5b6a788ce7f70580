// DOM builders that all views share. Text enters the page only as text nodes, so user input is never parsed as HTML.

/**
 * Set `attributes` on `element` and append `children`, which may be nested arrays. A function-valued attribute is an
 * event listener. Falsy children are skipped, so `condition && child` is an optional child.
 */
function populateElement(element, attributes, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== undefined && value !== null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

const createHtml = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function setChildren(element, ...children) {
  element.replaceChildren();
  populateElement(element, {}, children);
}

/** Return the truthy `children` with `separator` between them. */
const joinChildren = (children, separator) =>
  children.filter(Boolean).map((child, index) => [index > 0 && separator, child]);

const createDiv = (className, ...children) => createHtml("div", { class: className }, children);
const createSpan = (className, ...children) => createHtml("span", { class: className }, children);
const createLink = (href, ...children) => createHtml("a", { href }, children);
const createMutedText = (...children) => createSpan("muted", children);
const createWarning = (...children) => createSpan("warning", children);
const createCode = (text) => createHtml("code", {}, text);
const createHint = (...children) => createHtml("p", { class: "hint" }, children);
const createNotice = (...children) => createHtml("p", { class: "notice" }, children);
const createHeading = (...children) => createHtml("h1", { tabindex: -1 }, children);
/** Wrap a string in an h2 element. An element is returned as it is. */
const createSubheading = (title) => (title.nodeType ? title : createHtml("h2", {}, title));
const createHeadingRow = (title, ...controls) =>
  createDiv("heading-row", createSubheading(title), createDiv("toolbar", controls));
const createSection = (title, description, ...children) =>
  createHtml("section", {}, createSubheading(title), description && createHint(description), children);

// A palette entry is [color, isLight].
const getPaletteEntry = (index) => content.palette[index % content.palette.length];
const getColor = (index) => (index === MISSING_INDEX ? "#8a939c" : getPaletteEntry(index)[0]);
const getContrastColor = (index) => (getPaletteEntry(index)[1] ? "#000" : "#fff");
const createSwatch = (index) => createHtml("span", { class: "swatch", style: `background:${getColor(index)}` });

const getClassUrl = (classIndex) => `#class/${classIndex}`;
const createClassLink = (classIndex) => createLink(getClassUrl(classIndex), getClassName(classIndex));
const getClusterUrl = (cluster) => `#group/${cluster}`;
const getClusterTitle = (cluster) => `Cluster ${cluster}`;

/** Return the URL fragment of `image`: its ID, or its index if the ID is empty or belongs to an earlier image too. */
function getImageUrl(image) {
  const id = getImageId(image);
  const isAddressable = id && getImagesById().get(id) === image;
  return `#image/${isAddressable ? id.split("/").map(encodeURIComponent).join("/") : image}`;
}

/** Render `rows` of {label, value, text, href, color?, concept?} as horizontal bars, full at `maxValue`. */
function renderBarChart(rows, maxValue = Math.max(...rows.map((row) => row.value))) {
  function renderRow({ label, value, text, href, color, concept }) {
    const style = `width:${(100 * value) / (maxValue || 1)}%;background:${color ?? ""}`;
    return createHtml(
      "a",
      { class: "bar-row", href, "data-concept": concept?.key },
      createSpan("bar-label", label),
      createSpan("bar-track", createHtml("i", { style })),
      createSpan("value", text),
    );
  }
  return createDiv("bar-chart", rows.map(renderRow));
}

/** Render a row of statistics from [value, label, href?] `entries`. Falsy entries are skipped. */
function renderStats(entries) {
  const renderEntry = ([value, label, href]) =>
    createHtml(href ? "a" : "div", { href }, createHtml("b", {}, value), " ", createMutedText(label));
  return createDiv("stats", entries.filter(Boolean).map(renderEntry));
}

/** Render `items` a page at a time. The view state records the rendered length under `stateKey`. */
function renderPaginatedList(items, renderItem, { className, stateKey, pageSize = 60 }) {
  const list = createDiv(className);
  const button = createHtml("button", { class: "show-more", click: () => appendItems(pageSize)[0].focus() });
  function appendItems(count) {
    const start = list.children.length;
    const elements = items.slice(start, start + count).map((item) => renderItem(item));
    list.append(...elements);
    viewState.listLengths[stateKey] = list.children.length;
    button.textContent = `Show more (${formatNumber(items.length - list.children.length)} left)`;
    button.hidden = list.children.length === items.length;
    return elements;
  }
  appendItems(Math.max(pageSize, viewState.listLengths[stateKey] ?? 0));
  return createHtml("div", {}, list, button);
}

/** Render radio buttons for {value: text} `options`. A change sets `viewState[stateKey]` and re-renders the view. */
function renderRadioGroup(stateKey, label, options, selectedValue = viewState[stateKey]) {
  function renderOption([value, text]) {
    function handleChange() {
      viewState[stateKey] = value;
      refreshView(`[data-state-key="${stateKey}"] :checked`);
    }
    const attributes = { type: "radio", name: stateKey, checked: value === selectedValue, change: handleChange };
    return createHtml("label", {}, createHtml("input", attributes), text);
  }
  const attributes = { class: "radio-group", role: "radiogroup", "aria-label": label, "data-state-key": stateKey };
  return createHtml("div", attributes, Object.entries(options).map(renderOption));
}

/** Render `heading` with links to the `items` before and after `currentItem`, which wrap around at the ends. */
function renderPager(heading, { noun, items, currentItem, getUrl, breadcrumb = null }) {
  function createArrow(step, rel, label, symbol) {
    const href = getUrl(items.at((items.indexOf(currentItem) + step) % items.length));
    return createHtml("a", { class: "button", rel, href, "aria-label": label, title: label }, symbol);
  }
  const arrows = [createArrow(-1, "prev", `Previous ${noun}`, "←"), createArrow(1, "next", `Next ${noun}`, "→")];
  return createHeadingRow(heading, breadcrumb, arrows);
}
