const TAB_STOP = 4;

/** What is left of a line as its markers and indentation are taken off. */
export class Line {
  #column = 0;

  constructor(text) {
    this.rest = text;
    this.#measure();
  }

  /** Takes up to this many columns of white space. A tab may be taken in part. */
  dedent(columns) {
    const end = this.#column + Math.min(columns, this.indent);
    let taken = 0;
    while (this.#column < end) this.#column = advance(this.#column, this.rest[taken++]);
    this.rest = " ".repeat(this.#column - end) + this.rest.slice(taken);
    this.#column = end;
    this.#measure();
  }

  /** Takes the indentation, and a marker of this length. */
  takeMarker(length) {
    this.#column += this.indent + length;
    this.rest = this.content.slice(length);
    this.#measure();
  }

  #measure() {
    let [at, column] = [0, this.#column];
    while (this.rest[at] === " " || this.rest[at] === "\t") {
      column = advance(column, this.rest[at++]);
    }
    this.indent = column - this.#column;
    this.content = this.rest.slice(at);
  }
}

function advance(column, character) {
  return character === "\t" ? column + TAB_STOP - (column % TAB_STOP) : column + 1;
}
