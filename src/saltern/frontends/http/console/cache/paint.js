// Paints a layout. Each cell is one pixel of a small image, which is then enlarged and ruled,
// so the number of calls to the canvas does not grow with the blocks.

import { resolveColor } from "../shell/theme.js";
import { COLOURS } from "./mirror.js";

const FADED = 0.22;

/** This theme's colours, as pixels of an image. */
export function readPalette() {
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const pixel = (colour, alpha = 1) => {
    context.reset();
    Object.assign(context, { fillStyle: colour, globalAlpha: alpha }).fillRect(0, 0, 1, 1);
    return new Uint32Array(context.getImageData(0, 0, 1, 1).data.buffer)[0];
  };
  const colours = Array.from({ length: COLOURS }, (_, index) => resolveColor(`--cache-${index}`));
  return {
    full: colours.map((colour) => pixel(colour)),
    faded: colours.map((colour) => pixel(colour, FADED)),
    free: pixel(resolveColor("--sunken")),
    ring: resolveColor("--text"),
    halo: resolveColor("--surface"),
  };
}

/** With a `namespace`, the others fade. A `block` is ringed, and all but its prefix fades. */
export function paint(canvas, layout, palette, { namespace, block }) {
  const { columns, rows, pitch } = layout;
  const image = new ImageData(columns, rows);
  const pixels = new Uint32Array(image.data.buffer).fill(palette.free, 0, layout.cells);
  for (const run of layout.runs) {
    const bright = namespace ? run.namespace === namespace : !block;
    pixels.fill((bright ? palette.full : palette.faded)[run.namespace.colour], run.start, run.end);
  }
  if (block && !namespace) {
    const prefix = new Set();
    for (let each = block; each; each = each.parent) prefix.add(each);
    const { start = 0, end = 0 } =
      layout.runs.find((run) => run.namespace === block.namespace) ?? {};
    for (let cell = start; cell < end; cell += 1) {
      if (prefix.has(layout.blocks[cell])) pixels[cell] = palette.full[block.namespace.colour];
    }
  }
  const small = new OffscreenCanvas(columns, rows);
  small.getContext("2d").putImageData(image, 0, 0);

  canvas.height = rows * pitch; // which also clears it
  const context = canvas.getContext("2d");
  context.imageSmoothingEnabled = false;
  context.drawImage(small, 0, 0, columns * pitch, rows * pitch);
  const gap = pitch < 4 ? 0 : Math.max(1, Math.round(pitch / 10));
  if (gap) {
    for (let x = 1; x <= columns; x += 1) context.clearRect(x * pitch - gap, 0, gap, canvas.height);
    for (let y = 1; y <= rows; y += 1) context.clearRect(0, y * pitch - gap, canvas.width, gap);
  }
  const cell = block ? layout.blocks.indexOf(block) : -1;
  if (cell >= 0) ring(context, layout.cornerOf(cell), pitch - gap, palette);
}

function ring(context, [x, y], side, palette) {
  const margin = Math.max(0, (10 * devicePixelRatio - side) / 2); // around a cell too small to find
  for (const [strokeStyle, width] of [
    [palette.halo, 4],
    [palette.ring, 2],
  ]) {
    Object.assign(context, { strokeStyle, lineWidth: width * devicePixelRatio });
    context.strokeRect(x - margin, y - margin, side + 2 * margin, side + 2 * margin);
  }
}
