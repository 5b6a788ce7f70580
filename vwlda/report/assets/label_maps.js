// Geometry on part maps: areas, contours and label positions. A map is {size: [columns, rows], values, lengths}, the
// run-length encoding of the part of each grid cell in row-major order. Coordinates are in cells.

const SMOOTHING_PASSES = 3;
const MIN_VISIBLE_AREA = 0.004; // A concept with a smaller fraction of a map is treated as not visible on it.

/** Return the part of each cell, in row-major order. */
const decodeMap = memoize(({ size: [columnCount, rowCount], values, lengths }) => {
  const cells = new Int16Array(columnCount * rowCount);
  let offset = 0;
  values.forEach((partIndex, run) => {
    cells.fill(partIndex, offset, offset + lengths[run]);
    offset += lengths[run];
  });
  return cells;
});

const getPartAreas = memoize(({ values, lengths }) => {
  const cellCounts = new Int32Array(parts.length);
  const partIndices = [];
  let totalCount = 0;
  for (let run = 0; run < values.length; run++) {
    if (values[run] === MISSING_INDEX) continue;
    if (!cellCounts[values[run]]) partIndices.push(values[run]);
    cellCounts[values[run]] += lengths[run];
    totalCount += lengths[run];
  }
  return new Map(partIndices.map((index) => [parts[index], cellCounts[index] / totalCount]));
});

const getObjectAreas = memoize((map) => {
  const areas = new Map();
  for (const [part, area] of getPartAreas(map)) {
    const object = objects[part.object];
    areas.set(object, (areas.get(object) ?? 0) + area);
  }
  return areas;
});

/** Return a Map from each concept of `level` on `map` to its fraction of the cells that have a part. */
const getConceptAreas = (level, map) => (level === "part" ? getPartAreas(map) : getObjectAreas(map));
/** Return the area fraction of `concept` on `map`, or 0 if either is absent. */
const getConceptArea = (map, concept) => (map && getConceptAreas(concept.level, map).get(concept)) || 0;
/** Return the [concept, area fraction] pairs of `map`, by descending area. */
const rankConceptsByArea = (level, map) => sortByValue([...getConceptAreas(level, map)]);

/** Return a row-major mask that is 1 in the cells of `concepts`, padded with one cell of zeros on every side. */
function buildPaddedMask(map, concepts) {
  const [columnCount, rowCount] = map.size;
  const cells = decodeMap(map);
  const isSelected = new Uint8Array(parts.length + 1); // Indexed by part + 1, so that MISSING_INDEX maps to 0.
  for (const part of concepts.flatMap((concept) => getMemberParts(concept))) isSelected[part.index + 1] = 1;
  const stride = columnCount + 2;
  const mask = new Uint8Array(stride * (rowCount + 2));
  for (let y = 0; y < rowCount; y++) {
    for (let x = 0; x < columnCount; x++) mask[(y + 1) * stride + x + 1] = isSelected[cells[y * columnCount + x] + 1];
  }
  return mask;
}

/**
 * Return the smoothed contours of `concepts` as SVG path data. Each boundary cell contributes its outer edges,
 * directed clockwise, and the edges are followed until they close. A vertex is identified by the mask offset of the
 * cell at its lower right.
 */
function traceContours(map, concepts) {
  const mask = buildPaddedMask(map, concepts);
  const stride = map.size[0] + 2;
  const successors = new Map();
  const addEdge = (start, end) => successors.set(start, [...(successors.get(start) ?? []), end]);
  for (let offset = mask.indexOf(1); offset >= 0; offset = mask.indexOf(1, offset + 1)) {
    if (!mask[offset - stride]) addEdge(offset, offset + 1);
    if (!mask[offset + 1]) addEdge(offset + 1, offset + stride + 1);
    if (!mask[offset + stride]) addEdge(offset + stride + 1, offset + stride);
    if (!mask[offset - 1]) addEdge(offset + stride, offset);
  }
  let pathData = "";
  for (const [start, ends] of successors) {
    while (ends.length) {
      const vertices = [ends.pop()];
      while (vertices.at(-1) !== start) vertices.push(successors.get(vertices.at(-1)).pop());
      const polygon = vertices.map((vertex) => [(vertex % stride) - 1, Math.floor(vertex / stride) - 1]);
      pathData += `M${smoothPolygon(polygon, map.size).map(([x, y]) => `${x.toFixed(2)} ${y.toFixed(2)}`)}Z`;
    }
  }
  return pathData;
}

/** Smooth a closed `polygon` with a three-point moving average. Points on the border of the map stay fixed. */
function smoothPolygon(polygon, [columnCount, rowCount]) {
  for (let pass = 0; pass < SMOOTHING_PASSES; pass++) {
    polygon = polygon.map(([x, y], index, points) => {
      if (x === 0 || y === 0 || x === columnCount || y === rowCount) return [x, y];
      const previous = points.at(index - 1);
      const next = points[(index + 1) % points.length];
      return [(previous[0] + x + next[0]) / 3, (previous[1] + y + next[1]) / 3];
    });
  }
  return polygon;
}

/** Return the center and side of the largest square inside `concept`, found by dynamic programming. */
function findLargestSquare(map, concept) {
  // sides[offset] becomes the side of the largest square whose lower right cell is at that offset.
  const sides = Uint16Array.from(buildPaddedMask(map, [concept]));
  const stride = map.size[0] + 2;
  let bestOffset = 0;
  for (let offset = stride; offset < sides.length; offset++) {
    if (!sides[offset]) continue;
    sides[offset] = 1 + Math.min(sides[offset - 1], sides[offset - stride], sides[offset - stride - 1]);
    if (sides[offset] > sides[bestOffset]) bestOffset = offset;
  }
  const side = sides[bestOffset];
  return { x: (bestOffset % stride) - side / 2, y: Math.floor(bestOffset / stride) - side / 2, side };
}

/** Return for each cell of a square grid over the image the number of maps that have `concept` at its center. */
function computePositionHistogram(concept, gridSide) {
  const counts = new Float32Array(gridSide * gridSide);
  const toMaskCoordinate = (index, length) => 1 + Math.floor(((index + 0.5) * length) / gridSide);
  for (const { map } of previews.filter((preview) => getConceptArea(preview.map, concept))) {
    const [columnCount, rowCount] = map.size;
    const mask = buildPaddedMask(map, [concept]);
    for (let cell = 0; cell < counts.length; cell++) {
      const x = toMaskCoordinate(cell % gridSide, columnCount);
      const y = toMaskCoordinate(Math.floor(cell / gridSide), rowCount);
      counts[cell] += mask[y * (columnCount + 2) + x];
    }
  }
  return counts;
}
