// A canvas scatter plot of the images' 2-D layout, which lies in the unit square. A camera is the layout position
// {x, y} at the center of the canvas, and a `zoom` that is 1 when the whole layout is visible.

const MARKER_PIXELS = 46; // The side of a thumbnail marker.
const MAX_POINTS_WITH_THUMBNAILS = 700; // With more visible points, thumbnails would hide the layout's structure.
const MAX_PLOT_LABELS = 40;
const PLOT_MARGIN_PIXELS = 30;
const PICK_RADIUS_PIXELS = 14;

const COLOR_SCHEMES = {
  cluster: { getColorIndex: getCluster, getName: getClusterTitle, getPlotLabel: String, getUrl: getClusterUrl },
  class: { getColorIndex: getLabel, getName: getClassName, getPlotLabel: getClassName, getUrl: getClassUrl },
  prediction: { getColorIndex: getPrediction, getName: getClassName, getPlotLabel: getClassName, getUrl: getClassUrl },
};

const getPlottedImages = memoize(() => allImages.filter((image) => getCluster(image) !== MISSING_INDEX));
const getLayoutCoordinate = (image, axis) => images.layout[2 * image + axis] / BASIS_POINT_SCALE;
const createDefaultCamera = () => ({ x: 0.5, y: 0.5, zoom: 1 });
const loadImageElement = memoize((url) => Object.assign(new Image(), { src: url }));
const computeChebyshevDistance = (point, x, y) => Math.max(Math.abs(point.x - x), Math.abs(point.y - y));

/** Return the [width, height] of the layout, which is centered on (0.5, 0.5). */
const getLayoutExtents = memoize(() =>
  [0, 1].map((axis) => {
    const offsets = getPlottedImages().map((image) => Math.abs(getLayoutCoordinate(image, axis) - 0.5));
    return 2 * offsets.reduce((a, b) => Math.max(a, b), 0.05);
  }),
);

function computeMedianCoordinate(members, axis) {
  const coordinates = Float32Array.from(members, (image) => getLayoutCoordinate(image, axis));
  return coordinates.sort()[members.length >> 1];
}

class ScatterPlot {
  visiblePoints = []; // The {image, x, y} inside the canvas at the last draw, in CSS pixels.
  thumbnailPoints = []; // Those of `visiblePoints` that have a thumbnail marker.
  frameRequest = null;

  /** `camera` is modified in place. The plot draws itself whenever `canvas` is resized. */
  constructor(canvas, camera, colorScheme) {
    this.canvas = canvas;
    this.camera = camera;
    this.colorScheme = colorScheme;
    this.imagesByCategory = groupBy(getPlottedImages(), colorScheme.getColorIndex);
    this.imagesByCategory.delete(MISSING_INDEX);
    const categoriesBySize = sortDescending([...this.imagesByCategory], ([, members]) => members.length);
    this.labels = categoriesBySize.slice(0, MAX_PLOT_LABELS).map(([category, members]) => ({
      text: colorScheme.getPlotLabel(category),
      x: computeMedianCoordinate(members, 0),
      y: computeMedianCoordinate(members, 1),
    }));
    new ResizeObserver(() => canvas.isConnected && this.drawFrame()).observe(canvas);
  }

  get size() {
    return [this.canvas.clientWidth, this.canvas.clientHeight];
  }

  /** CSS pixels per layout unit. */
  get scale() {
    const axisScales = this.size.map((length, axis) => (length - 2 * PLOT_MARGIN_PIXELS) / getLayoutExtents()[axis]);
    return this.camera.zoom * Math.min(...axisScales);
  }

  requestFrame = () => (this.frameRequest ??= requestAnimationFrame(() => this.drawFrame()));

  drawFrame() {
    const { canvas, camera, scale } = this;
    const [width, height] = this.size;
    const toCanvasX = (x) => width / 2 + (x - camera.x) * scale;
    const toCanvasY = (y) => height / 2 + (y - camera.y) * scale;
    this.frameRequest = null;
    this.thumbnailPoints = [];
    this.visiblePoints = getPlottedImages()
      .map((image) => ({
        image,
        x: toCanvasX(getLayoutCoordinate(image, 0)),
        y: toCanvasY(getLayoutCoordinate(image, 1)),
      }))
      .filter(({ x, y }) => x >= 0 && y >= 0 && x <= width && y <= height);

    // Setting the size also clears the canvas and resets its context.
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    this.drawPoints(context, clamp(0.22 * Math.sqrt((width * height) / (this.visiblePoints.length + 1)), 1, 5));
    if (this.visiblePoints.length <= MAX_POINTS_WITH_THUMBNAILS) this.drawThumbnails(context);
    if (camera.zoom < 3) this.drawLabels(context, toCanvasX, toCanvasY);
  }

  drawPoints(context, radius) {
    for (const [category, points] of groupBy(this.visiblePoints, ({ image }) =>
      this.colorScheme.getColorIndex(image),
    )) {
      context.fillStyle = getColor(category);
      for (const { x, y } of points) {
        context.beginPath();
        context.arc(x, y, radius, 0, 2 * Math.PI);
        context.fill();
      }
    }
  }

  /** Greedily draw thumbnails that do not overlap, starting with the most central images of the clusters. */
  drawThumbnails(context) {
    for (const point of sortAscending(this.visiblePoints, ({ image }) => images.centralityRank[image])) {
      const { image, x, y } = point;
      if (this.thumbnailPoints.some((other) => computeChebyshevDistance(other, x, y) < MARKER_PIXELS + 4)) continue;
      const sprite = getSprite(image) ?? { url: getPreviewUrl(getPreview(image)), columnCount: 1, column: 0, row: 0 };
      if (!sprite.url) continue;
      const sheet = loadImageElement(sprite.url);
      if (!sheet.complete) sheet.addEventListener("load", this.requestFrame);
      this.thumbnailPoints.push(point);
      if (!sheet.complete || !sheet.naturalWidth) continue;
      const cellWidth = sheet.naturalWidth / sprite.columnCount;
      const cellHeight = sheet.naturalHeight / sprite.columnCount;
      const sourceRect = [sprite.column * cellWidth, sprite.row * cellHeight, cellWidth, cellHeight];
      const left = x - MARKER_PIXELS / 2;
      const top = y - MARKER_PIXELS / 2;
      context.fillStyle = getColor(this.colorScheme.getColorIndex(image));
      context.fillRect(left - 2, top - 2, MARKER_PIXELS + 4, MARKER_PIXELS + 4);
      context.drawImage(sheet, ...sourceRect, left, top, MARKER_PIXELS, MARKER_PIXELS);
    }
  }

  drawLabels(context, toCanvasX, toCanvasY) {
    Object.assign(context, { font: "600 13px system-ui, sans-serif", textAlign: "center", fillStyle: "#1b2127" });
    Object.assign(context, { lineWidth: 4, lineJoin: "round", strokeStyle: "#fff" });
    for (const { text, x, y } of this.labels) {
      context.strokeText(text, toCanvasX(x), toCanvasY(y));
      context.fillText(text, toCanvasX(x), toCanvasY(y));
    }
  }

  /** Return the image whose thumbnail or point is at the canvas position (`x`, `y`), or MISSING_INDEX. */
  pickImage(x, y) {
    const marker = this.thumbnailPoints.find((point) => computeChebyshevDistance(point, x, y) <= MARKER_PIXELS / 2);
    if (marker) return marker.image;
    let nearest = { image: MISSING_INDEX, distance: PICK_RADIUS_PIXELS };
    for (const point of this.visiblePoints) {
      const distance = computeChebyshevDistance(point, x, y);
      if (distance < nearest.distance) nearest = { image: point.image, distance };
    }
    return nearest.image;
  }

  /** Move the points by (`deltaX`, `deltaY`) CSS pixels. */
  panCamera(deltaX, deltaY) {
    const { scale, camera } = this;
    camera.x = clamp(camera.x - deltaX / scale, 0, 1);
    camera.y = clamp(camera.y - deltaY / scale, 0, 1);
    this.requestFrame();
  }

  /** Multiply the zoom by `factor`, keeping the canvas position (`x`, `y`) fixed. */
  zoomCamera(factor, x = this.size[0] / 2, y = this.size[1] / 2) {
    const previousZoom = this.camera.zoom;
    this.camera.zoom = clamp(previousZoom * factor, 1, 400);
    const relativeChange = this.camera.zoom / previousZoom - 1;
    this.panCamera((this.size[0] / 2 - x) * relativeChange, (this.size[1] / 2 - y) * relativeChange);
  }
}
