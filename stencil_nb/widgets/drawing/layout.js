// Share the board's room between its plots. All lengths are in em, so that a larger font scales them all.
//
// The fields come first: they get the largest size at which they fit the window with the controls. The
// throughput goes beside them if that costs them little, and else in a strip underneath.

const MARGIN = { top: 0.6, bottom: 3.2, stripBottom: 1.9, caption: 1.7 };
const AROUND = MARGIN.caption + MARGIN.top + MARGIN.bottom;
const AROUND_STRIP = MARGIN.caption + MARGIN.top + MARGIN.stripBottom;
const LEAST = { height: 10, beside: 19, strip: 4.5, aspect: 1.1 };
const TALLEST_STRIP = 9;

const total = (items, measure) => items.reduce((sum, item) => sum + measure(item), 0);

// A field has `margins` to its sides, and an `aspect` unless it may take any shape.
function sizeRow(row, width, tallest) {
  const room = Math.max(width - total(row, (field) => field.margins), row.length);
  const aspects = total(row, (field) => field.aspect ?? LEAST.aspect);
  const height = Math.min(tallest, room / aspects);
  const spare = (room - height * aspects) / row.filter((field) => !field.aspect).length;
  return row.map(({ aspect }) => ({ height, width: aspect ? height * aspect : height * LEAST.aspect + spare }));
}

// Of all the numbers of columns, the one that makes the fields largest.
function bestGrid(fields, width, height) {
  let best = { sizes: [], width: 0, height: 0, score: 0 };
  for (let columns = fields.length; columns > 0; columns--) {
    const rows = [];
    for (let first = 0; first < fields.length; first += columns) rows.push(fields.slice(first, first + columns));
    const sized = rows.map((row) => sizeRow(row, width, Math.max(height / rows.length - AROUND, LEAST.height)));
    const widths = rows.map((row, n) => total(row, (field) => field.margins) + total(sized[n], (size) => size.width));
    const grid = { sizes: sized.flat(), width: Math.max(...widths), height: total(sized, ([size]) => size.height + AROUND) };
    // A curve gains little from being very wide.
    const side = (size, n) => Math.sqrt(size.height * (fields[n].aspect ? size.width : Math.min(size.width, 2 * size.height)));
    grid.score = Math.min(...grid.sizes.map(side)) * Math.min(height / grid.height, 1);
    if (grid.score > best.score) best = grid;
  }
  return best;
}

// The fields' grid, and the size of the throughput's whole tile.
function arrange(fields, width, height) {
  const whole = bestGrid(fields, width, height);
  const beside = bestGrid(fields, width - LEAST.beside, height);
  const images = fields.filter((field) => field.aspect).length;
  if (images && images === fields.length && beside.score >= whole.score * 0.85) {
    return { grid: beside, throughput: { width: width - beside.width, height: beside.height, isStrip: false } };
  }
  // Curves can spare the height for the strip. Under images, it may have to be scrolled to.
  const grid = images ? whole : bestGrid(fields, width, height - AROUND_STRIP - LEAST.strip);
  const strip = Math.min(Math.max(height - grid.height - AROUND_STRIP, LEAST.strip), TALLEST_STRIP);
  return { grid, throughput: { width, height: strip + AROUND_STRIP, isStrip: true } };
}
