// Rendering of previews and their overlays. The pixels come from the embedded JPEG, the image file or the thumbnail.

const BROWSER_IMAGE_EXTENSIONS = /\.(jpe?g|jpe|jfif|a?png|gif|webp|bmp|avif)$/i;
// The minimum side of a crop as a fraction of the image's shorter side, so that its content stays recognizable.
const MIN_CROP_FRACTIONS = { part: 0.3, object: 0.55 };

const spriteIndexByImage = new Map(Array.from(sprites.images, (image, spriteIndex) => [image, spriteIndex]));

/** Return a blob URL, which is short enough to repeat in the style of many elements but slow to create. */
const getSpriteSheetUrl = memoize((jpeg) =>
  URL.createObjectURL(new Blob([decodeBase64(jpeg)], { type: "image/jpeg" })),
);

/** Return the sprite sheet of the thumbnail of `image` and its cell in that sheet, or null if it has no thumbnail. */
function getSprite(image) {
  const spriteIndex = spriteIndexByImage.get(image);
  if (spriteIndex === undefined) return null;
  const { sheets, columnCount } = sprites;
  const url = getSpriteSheetUrl(sheets[Math.floor(spriteIndex / columnCount ** 2)]);
  const row = Math.floor(spriteIndex / columnCount) % columnCount;
  return { url, columnCount, column: spriteIndex % columnCount, row };
}

/** Percent-encode a component of an image ID, in which an escape such as \xe9 stands for a byte that is not UTF-8. */
const encodePathComponent = (name) => encodeURIComponent(name).replace(/%5Cx(5c|[89a-f][0-9a-f])/g, "%$1");

/** Return the relative URL of the file of `image`, or null if it is outside the image root or cannot be displayed. */
function getFileUrl(image) {
  const components = getImageId(image).split("/");
  const isInsideRoot = components.every((name) => name && name !== "..");
  const isDisplayable = BROWSER_IMAGE_EXTENSIONS.test(components.at(-1)) && !isLargeRaster(image);
  if (!sourceFiles.relativePathParts || !isInsideRoot || !isDisplayable) return null;
  return [".", ...sourceFiles.relativePathParts, ...components].map(encodePathComponent).join("/");
}

function getPreviewUrl({ image, bounds, jpeg, error }) {
  if (jpeg) return `data:image/jpeg;base64,${jpeg}`;
  return bounds || error ? null : getFileUrl(image);
}

function getAspectRatio({ image, bounds = null }) {
  const [width, height] = bounds ? bounds.slice(2) : getRow(images.size, image);
  return width && height ? width / height : 4 / 3;
}

function renderThumbnail({ url, columnCount, column, row }) {
  const position = [column, row].map((index) => `${(100 * index) / (columnCount - 1)}%`).join(" ");
  const size = `${100 * columnCount}% ${100 * columnCount}%`;
  return createHtml("span", { class: "thumbnail", style: `background:url(${url}) ${position} / ${size}` });
}

function handleImageLoadError({ target }) {
  target.closest(".preview-box").append(createSpan("missing-file", "File not loaded"));
  target.remove();
  document.getElementById("missing-files").hidden = false;
}

/** Render the part proportions of `image` as stacked bars, which stand in if it has neither pixels nor a map. */
function renderProportionBars(image) {
  const renderBar = ([part, proportion]) =>
    createHtml("i", { style: `height:${100 * proportion}%;background:${getConceptColor(part)}` });
  return createDiv("proportion-bars", getImageConcepts("part", image).map(renderBar));
}

/** Render the pixels of `preview` under `overlay`. The thumbnail shows until the file loads, or if it fails to. */
function renderPreview(preview, overlay = null) {
  const url = getPreviewUrl(preview);
  const sprite = !preview.jpeg && !preview.bounds && getSprite(preview.image);
  const isPlaceholder = !url && !sprite;
  if (isPlaceholder) overlay ||= renderMapOverlay(preview, "part") ?? renderProportionBars(preview.image);
  return createHtml(
    "div",
    { class: isPlaceholder ? "preview placeholder" : "preview", style: `--image-aspect:${getAspectRatio(preview)}` },
    sprite && renderThumbnail(sprite),
    url && createHtml("img", { loading: "lazy", alt: "", error: handleImageLoadError, src: url }),
    overlay,
  );
}

const renderPreviewBox = (preview, overlay = null) => createDiv("preview-box", renderPreview(preview, overlay));
const createMapSvg = (map, ...shapes) =>
  createSvg("svg", { viewBox: `0 0 ${map.size.join(" ")}`, preserveAspectRatio: "none" }, shapes);

/** Wrap an SVG `shape` in a link to `concept`. It is outside the tab order, because a legend has the same link. */
const createShapeLink = (concept, tooltip, shape) =>
  createSvg("a", { href: getConceptUrl(concept), tabindex: -1 }, createSvg("title", {}, tooltip), shape);

/** Render a badge with the name of `concept`, or else `fallbackText`, at a position given in percent. */
function renderPositionedBadge(concept, xPercent, yPercent, fallbackText = `${concept.level} ${concept.index}`) {
  const attributes = { class: "map-label", style: `--x:${xPercent}%;--y:${yPercent}%`, "data-concept": concept.key };
  return createHtml("span", attributes, renderBadge(concept, concept.name || fallbackText));
}

/** Label `concept` at its largest inscribed square, if that spans at least `minSideFraction` of the longer side. */
function renderMapLabel(map, concept, minSideFraction, shouldShowLevel = false) {
  const { x, y, side } = findLargestSquare(map, concept);
  if (side < minSideFraction * Math.max(...map.size)) return null;
  const fallbackText = shouldShowLevel ? undefined : String(concept.index);
  return renderPositionedBadge(concept, (100 * x) / map.size[0], (100 * y) / map.size[1], fallbackText);
}

/**
 * Render each concept of `level` as a colored, labelled region, which is a link if `isInteractive`. Return null if the
 * preview has no map, or if `level` is neither "part" nor "object".
 */
function renderMapOverlay({ map }, level, isInteractive = false) {
  if (!map || !conceptsByLevel[level]) return null;
  const mergedConcepts = groupBy(getConceptAreas(level, map).keys(), getCanonicalConcept);
  const regions = [...mergedConcepts].map(([canonical, members]) => {
    const path = createSvg("path", {
      class: "region",
      d: traceContours(map, members),
      fill: getConceptColor(canonical),
      "data-concept": members[0].key,
    });
    return isInteractive ? createShapeLink(canonical, getConceptTitle(canonical), path) : path;
  });
  const minSideFraction = (isInteractive ? 5 : 12) / Math.max(100, ...map.size);
  const labels = [...mergedConcepts.values()].map(([concept]) =>
    renderMapLabel(map, concept, minSideFraction, isInteractive && level === "object"),
  );
  return [createMapSvg(map, regions), labels];
}

/** Outline `concepts` and hatch the rest of the preview. Return null if it has no map. */
function renderHighlightOverlay({ map }, concepts, shouldLabel = false) {
  if (!map) return null;
  const contours = concepts.map((concept) => traceContours(map, [concept]));
  const unionContours = concepts.length > 1 ? traceContours(map, concepts) : contours[0];
  // Under the even-odd fill rule, the contours are holes in the rectangle.
  const hatching = createSvg("path", { class: "hatching", d: `M0 0H${map.size[0]}V${map.size[1]}H0Z${unionContours}` });
  const outlines = concepts.map((concept, index) => {
    const color = getConceptColor(concept);
    return createSvg("path", { class: "outline", d: contours[index], color, "data-concept": concept.key });
  });
  const labels = shouldLabel && concepts.map((concept) => renderMapLabel(map, concept, 0));
  return [createMapSvg(map, hatching, outlines), labels];
}

/** Render a square crop of `preview` around the largest inscribed square of `part`, with `concept` highlighted. */
function renderCrop({ preview, part }, concept) {
  const [columnCount, rowCount] = preview.map.size;
  const square = findLargestSquare(preview.map, part);
  const maxSide = Math.min(columnCount, rowCount);
  const side = clamp(1.2 * square.side, MIN_CROP_FRACTIONS[concept.level] * maxSide, maxSide);
  const toCssLength = (length) => `${(100 * length) / side}%`;
  const toCssOffset = (center, length) => toCssLength(-clamp(center - side / 2, 0, length - side));
  const element = renderPreview(preview, renderHighlightOverlay(preview, [concept]));
  Object.assign(element.style, {
    width: toCssLength(columnCount),
    height: toCssLength(rowCount),
    left: toCssOffset(square.x, columnCount),
    top: toCssOffset(square.y, rowCount),
  });
  return createDiv("preview-box crop", element);
}
