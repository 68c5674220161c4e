// Where each block of one level lies: a cell each, in rows, by tenant and then by salt.

const FEWEST_CELLS = 256;
const LARGEST_PITCH = 24;

export class Layout {
  /** Each namespace's stretch of cells, as `{namespace, start, end}`. */
  runs = [];
  used = 0;
  #level;
  #blocks = null;

  constructor(mirror, level) {
    this.#level = level;
    const tenants = Map.groupBy(mirror.namespaces.values(), (namespace) => namespace.tenant);
    for (const namespaces of tenants.values()) {
      for (const namespace of namespaces) {
        const { size } = namespace.levels[level];
        if (size) this.runs.push({ namespace, start: this.used, end: (this.used += size) });
      }
    }
    this.capacity = mirror.capacities[level];
    // Most of a large cache may be empty, and would leave the blocks too small to see.
    const roomy = Math.max(FEWEST_CELLS, 2 ** Math.ceil(Math.log2(this.used + 1)));
    this.cells = Math.max(this.used, Math.min(this.capacity, roomy));
  }

  /** The block in each used cell. It is only worked out for a map that somebody points at. */
  get blocks() {
    if (this.#blocks === null) {
      this.#blocks = [];
      for (const { namespace } of this.runs) {
        for (const block of namespace.levels[this.#level]) this.#blocks.push(block);
      }
    }
    return this.#blocks;
  }

  /** Chooses the largest cells that fit. Sizes are in device pixels, `ratio` to a CSS one. */
  fit(width, height, ratio) {
    const rowsAt = (pitch) => Math.ceil(this.cells / Math.floor(width / pitch));
    let pitch = Math.min(width, Math.round(LARGEST_PITCH * ratio));
    while (pitch > 1 && rowsAt(pitch) * pitch > height) pitch -= 1;
    this.pitch = pitch;
    this.columns = Math.floor(width / pitch);
    // More free cells fill up the last row, and keep a map from being much lower than its room.
    const rows = Math.max(rowsAt(pitch), Math.round((0.65 * height) / pitch));
    this.cells = Math.max(this.cells, Math.min(this.capacity, rows * this.columns));
    this.rows = rowsAt(pitch);
    return this;
  }

  cellAt(x, y) {
    const column = Math.floor(x / this.pitch);
    return x < 0 || y < 0 || column >= this.columns
      ? -1
      : Math.floor(y / this.pitch) * this.columns + column;
  }

  cornerOf(cell) {
    return [(cell % this.columns) * this.pitch, Math.floor(cell / this.columns) * this.pitch];
  }
}
