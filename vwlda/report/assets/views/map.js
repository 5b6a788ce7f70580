// The map view: an interactive scatter plot of the collection, above a gallery of the images that it shows.

const DRAG_THRESHOLD_PIXELS = 5; // A pointer that moves farther while pressed is a drag, not a click.
const MAP_DEBOUNCE_MS = 200;
const MAX_LEGEND_ENTRIES = 60;

/** Make `plot` zoom by wheel or pinch and pan by drag. `onHover` and `onPick` receive an image or MISSING_INDEX. */
function attachPointerControls(plot, { onCameraChange, onHover, onPick }) {
  const pressedPointers = new Map(); // The last position of each pointer, by ID.
  let dragDistance = 0;
  const getPosition = (event) => [event.offsetX, event.offsetY];

  function handlePointerDown(event) {
    if (!pressedPointers.size) dragDistance = 0;
    pressedPointers.set(event.pointerId, getPosition(event));
    plot.canvas.setPointerCapture(event.pointerId);
  }
  function handlePointerMove(event) {
    const [x, y] = getPosition(event);
    if (!pressedPointers.has(event.pointerId)) return onHover(plot.pickImage(x, y), x, y);
    const [lastX, lastY] = pressedPointers.get(event.pointerId);
    pressedPointers.set(event.pointerId, [x, y]);
    dragDistance += Math.hypot(x - lastX, y - lastY);
    const pinchAnchor = [...pressedPointers].find(([pointerId]) => pointerId !== event.pointerId)?.[1];
    if (pinchAnchor) {
      const [anchorX, anchorY] = pinchAnchor;
      const factor = (Math.hypot(x - anchorX, y - anchorY) + 1) / (Math.hypot(lastX - anchorX, lastY - anchorY) + 1);
      plot.zoomCamera(factor, anchorX, anchorY);
    } else {
      plot.panCamera(x - lastX, y - lastY);
    }
    onCameraChange();
  }
  function handleWheel(event) {
    event.preventDefault();
    const deltaPixels = event.deltaY * (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30);
    plot.zoomCamera(2 ** (-clamp(deltaPixels, -300, 300) / 300), ...getPosition(event));
    onCameraChange();
  }

  populateElement(plot.canvas, {
    pointerdown: handlePointerDown,
    pointermove: handlePointerMove,
    wheel: handleWheel,
    click: (event) => dragDistance <= DRAG_THRESHOLD_PIXELS && onPick(plot.pickImage(...getPosition(event))),
    lostpointercapture: (event) => pressedPointers.delete(event.pointerId),
    pointerleave: () => onHover(MISSING_INDEX),
  });
}

function renderZoomControls(plot, onCameraChange) {
  function createButton(label, symbol, updateCamera) {
    function handleClick() {
      updateCamera();
      plot.requestFrame();
      onCameraChange();
    }
    return createHtml("button", { "aria-label": label, title: label, click: handleClick }, symbol);
  }
  return createDiv(
    "zoom-controls",
    createButton("Zoom in", "+", () => plot.zoomCamera(2)),
    createButton("Zoom out", "−", () => plot.zoomCamera(0.5)),
    createButton("Show all", "⤢", () => Object.assign(plot.camera, createDefaultCamera())),
  );
}

function renderPlotLegend({ imagesByCategory, colorScheme }) {
  const categories = [...imagesByCategory.keys()].sort((a, b) => a - b).slice(0, MAX_LEGEND_ENTRIES);
  const renderEntry = (index) => createLink(colorScheme.getUrl(index), createSwatch(index), colorScheme.getName(index));
  return createDiv("legend", categories.map(renderEntry));
}

/** Return the images that `plot` shows, by distance from its center. */
function listVisibleImages(plot) {
  const [width, height] = plot.size;
  const points = sortAscending(plot.visiblePoints, ({ x, y }) => Math.hypot(x - width / 2, y - height / 2));
  return points.map(({ image }) => image);
}

function renderMapView() {
  viewState.camera ??= createDefaultCamera();
  const colorBy = viewState.colorBy ?? "cluster";
  const canvas = createHtml("canvas", { role: "img", "aria-label": "Scatter plot of the images by similarity" });
  const plot = new ScatterPlot(canvas, viewState.camera, COLOR_SCHEMES[colorBy]);
  const tooltip = createDiv("tooltip");
  const galleryContainer = createHtml("div");
  let hoveredImage = MISSING_INDEX;
  let debounceTimer;

  function updateGallery() {
    plot.drawFrame();
    const title = `${formatCount(plot.visiblePoints.length, "image")} in view`;
    const gallery = renderGallery(listVisibleImages(plot), { pageSize: 18, renderOverlay: null });
    setChildren(galleryContainer, createSection(title, "By distance from the center.", gallery));
  }
  function updateTooltip(image, x = 0, y = 0) {
    const hasImage = image !== MISSING_INDEX;
    canvas.style.cursor = hasImage ? "pointer" : "";
    if (image !== hoveredImage)
      setChildren(tooltip, hasImage && [renderPreviewBox(getPreview(image)), getImageId(image)]);
    hoveredImage = image;
    tooltip.style.left = `${x + (x < canvas.clientWidth / 2 ? 24 : -204)}px`;
    tooltip.style.top = `${clamp(y - 80, 4, canvas.clientHeight - 210)}px`;
  }
  function handleCameraChange() {
    updateTooltip(MISSING_INDEX);
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(() => canvas.isConnected && updateGallery(), MAP_DEBOUNCE_MS);
  }
  function openImage(image) {
    if (image === MISSING_INDEX) return;
    setImageSequence(listVisibleImages(plot));
    location.hash = getImageUrl(image);
  }

  attachPointerControls(plot, { onCameraChange: handleCameraChange, onHover: updateTooltip, onPick: openImage });
  runAfterRender(updateGallery);
  const colorOptions = {
    cluster: "Clusters",
    ...(hasLabelledImages && { class: "Classes" }),
    ...(images.predictions && { prediction: "Predictions" }),
  };
  return [
    createHeadingRow(
      createHeading("Map of the collection"),
      Object.keys(colorOptions).length > 1 && renderRadioGroup("colorBy", "Color by", colorOptions, colorBy),
    ),
    createHint(
      "Similar images lie near each other; long distances are not meaningful. ",
      "Scroll or pinch to zoom, drag to pan, and click to open an image.",
    ),
    createDiv(
      "map-view",
      createDiv("scatter-plot", canvas, renderZoomControls(plot, handleCameraChange), tooltip),
      renderPlotLegend(plot),
    ),
    galleryContainer,
  ];
}

/** Render a plot without controls that links to the map view. */
function renderStaticMap() {
  const canvas = createHtml("canvas");
  // The plot is below the first screen, so it is deferred to let that paint first.
  setTimeout(() => new ScatterPlot(canvas, createDefaultCamera(), COLOR_SCHEMES.cluster), MAP_DEBOUNCE_MS);
  return createHtml("a", { class: "scatter-plot small", href: "#map", "aria-label": "Open the map" }, canvas);
}
