// Markdown's blocks, built in the DOM a line at a time. A line's work can be taken back.

import { copyButton } from "../shell/copy.js";
import { h } from "../shell/dom.js";
import { renderInline } from "./inline.js";
import { Line } from "./line.js";
import { tableColumns, tableRow } from "./table.js";

const CODE_INDENT = 4;
const MAX_DEPTH = 24; // of quotes and lists; past it their markers are text
const FENCE = /^(?:(`{3,})(?!`)([^`]*)|(~{3,})(.*))$/s;
const HEADING = /^(#{1,6})(?:[ \t]|$)/;
const ITEM = /^(?:([-+*])|(\d{1,9})([.)]))(?=[ \t]|$)/;
const RULE = /^([-*_])[ \t]*\1[ \t]*\1/;
const ONLY_ONE_MARK = /^(?:[- \t]+|[* \t]+|[_ \t]+)$/;
const UNDERLINE = /^(?:=+|-+)[ \t]*$/;

export class Blocks {
  #root;
  // These two are replaced and never changed, so that `attempt` can put them back.
  #open = []; // quotes {element} and list items {element, indent}, from the outside in
  #leaf = null; // the paragraph, fence, indented code or table that the next line may go on
  #undo = null;

  constructor(root) {
    this.#root = root;
  }

  /** Adds a line that may yet grow, and returns the function that takes it back. */
  attempt(text) {
    const [open, leaf, undo] = [this.#open, this.#leaf, []];
    this.#undo = undo;
    this.add(text);
    this.#undo = null;
    return () => {
      for (const step of undo.reverse()) step();
      [this.#open, this.#leaf] = [open, leaf];
    };
  }

  /** A paragraph is drawn when it ends, or by this. */
  drawParagraph() {
    if (this.#leaf?.kind !== "paragraph") return;
    const { element, earlier, last } = this.#leaf;
    element.replaceChildren();
    for (const piece of renderInline(earlier + last)) element.append(piece);
  }

  add(text) {
    const line = new Line(text);
    let depth = 0;
    while (depth < this.#open.length && continues(this.#open[depth], line)) depth++;
    const inLeaf = () => depth === this.#open.length && this.#leaf?.kind;
    if (inLeaf() === "fence") return this.#addToFence(line);
    if (inLeaf() === "indented" && this.#addToIndented(line)) return;
    if (inLeaf() === "paragraph" && this.#endsParagraphAsHead(line)) return;
    while (depth < MAX_DEPTH && this.#openContainer(line, depth, inLeaf() === "paragraph")) depth++;

    const { content } = line;
    if (content === "") return this.#closeTo(depth);
    if (line.indent < CODE_INDENT && this.#openMarkedLeaf(line, depth)) return;
    if (this.#leaf?.kind === "paragraph") {
      const { earlier, last } = this.#leaf;
      this.#leaf = { ...this.#leaf, earlier: `${earlier}${last}\n`, last: content.trimEnd() };
    } else if (line.indent >= CODE_INDENT) {
      this.#leaf = { kind: "indented", code: this.#openCode(depth, ""), blanks: "" };
      this.#addToIndented(line);
    } else if (inLeaf() === "table") {
      this.#put(this.#leaf.body, tableRow("td", content, this.#leaf.columns));
    } else {
      const element = this.#put(this.#closeTo(depth), h("p"));
      this.#leaf = { kind: "paragraph", element, earlier: "", last: content.trimEnd() };
    }
  }

  #openContainer(line, depth, inParagraph) {
    const { content, indent } = line;
    if (takeQuoteMark(line)) {
      const element = this.#put(this.#closeTo(depth), h("blockquote"));
      this.#open = [...this.#open, { element }];
      return true;
    }
    const item = indent < CODE_INDENT && !isRule(content) && ITEM.exec(content);
    if (!item) return false;
    const [marker, bullet, digits = "1", delimiter] = item;
    const [number, bare] = [Number(digits), content.trimEnd() === marker];
    if (inParagraph && (bare || number !== 1)) return false;
    line.takeMarker(marker.length);
    const gap = bare || line.indent > CODE_INDENT ? 1 : line.indent;
    line.dedent(gap);

    const parent = this.#closeTo(depth);
    let list = parent.lastElementChild;
    if (list?.dataset.mark !== (bullet ?? delimiter)) {
      const attributes = { "data-mark": bullet ?? delimiter, start: number !== 1 && number };
      list = this.#put(parent, h(bullet ? "ul" : "ol", attributes));
    }
    const element = this.#put(list, h("li"));
    this.#open = [...this.#open, { element, indent: indent + marker.length + gap }];
    return true;
  }

  #openMarkedLeaf({ content, indent }, depth) {
    const [fence, hashes] = [FENCE.exec(content), HEADING.exec(content)?.[1]];
    if (fence) {
      const language = (fence[2] ?? fence[4]).trim().split(/\s/, 1)[0];
      const code = this.#openCode(depth, language);
      this.#leaf = { kind: "fence", code, mark: fence[1] ?? fence[3], indent };
    } else if (hashes) {
      const text = content.slice(hashes.length).trimEnd().replace(/[ \t]#+$/, "");
      this.#put(this.#closeTo(depth), heading(hashes.length, text.trim()));
    } else if (isRule(content)) this.#put(this.#closeTo(depth), h("hr"));
    else return false;
    return true;
  }

  /** A line of dashes can make a heading of the paragraph, or a table's head of its last line. */
  #endsParagraphAsHead({ content, indent }) {
    const { element, earlier, last } = this.#leaf;
    const columns = tableColumns(last, content);
    if (indent >= CODE_INDENT || !(columns || UNDERLINE.test(content))) return false;
    const parent = element.parentNode;
    if (columns && earlier) {
      this.#leaf = { ...this.#leaf, earlier: "", last: earlier.slice(0, -1) };
      this.drawParagraph();
    } else {
      element.remove();
      this.#undo?.push(() => parent.append(element));
    }
    if (columns) {
      const [head, body] = [h("thead", null, tableRow("th", last, columns)), h("tbody")];
      this.#put(parent, h("div", { class: "table-frame" }, h("table", null, head, body)));
      this.#leaf = { kind: "table", body, columns };
    } else {
      this.#put(parent, heading(content[0] === "=" ? 1 : 2, earlier + last));
      this.#leaf = null;
    }
    return true;
  }

  #openCode(depth, language) {
    const code = h("code");
    const copy = copyButton("Copy code", () => code.textContent.replace(/\n$/, ""));
    const caption = h("figcaption", null, h("span", null, language), copy);
    this.#put(this.#closeTo(depth), h("figure", { class: "code" }, caption, h("pre", null, code)));
    return code;
  }

  #addToFence(line) {
    const { code, mark, indent } = this.#leaf;
    const text = line.content.trimEnd();
    if (line.indent < CODE_INDENT && text.startsWith(mark) && /^(?:`+|~+)$/.test(text)) {
      this.#leaf = null;
    } else {
      line.dedent(indent);
      this.#put(code, new Text(`${line.rest}\n`));
    }
  }

  #addToIndented(line) {
    if (line.content !== "" && line.indent < CODE_INDENT) return false;
    line.dedent(CODE_INDENT);
    const text = `${this.#leaf.blanks}${line.rest}\n`; // blank lines count only if code follows
    if (line.content !== "") this.#put(this.#leaf.code, new Text(text));
    this.#leaf = { ...this.#leaf, blanks: line.content === "" ? text : "" };
    return true;
  }

  /** Ends the leaf and the deeper containers, and returns the element that new blocks go in. */
  #closeTo(depth) {
    this.drawParagraph();
    [this.#open, this.#leaf] = [this.#open.slice(0, depth), null];
    return this.#open.at(-1)?.element ?? this.#root;
  }

  #put(parent, node) {
    parent.append(node);
    this.#undo?.push(() => node.remove());
    return node;
  }
}

/** Whether the line stays in this container. If so, it loses the container's prefix. */
function continues({ element, indent }, line) {
  if (indent === undefined) return takeQuoteMark(line);
  if (line.content === "" ? !element.hasChildNodes() : line.indent < indent) return false;
  line.dedent(indent);
  return true;
}

function takeQuoteMark(line) {
  if (line.indent >= CODE_INDENT || line.content[0] !== ">") return false;
  line.takeMarker(1);
  line.dedent(1);
  return true;
}

function isRule(content) {
  return RULE.test(content) && ONLY_ONE_MARK.test(content);
}

/** The page's own headings have the first two levels. */
function heading(level, text) {
  return h(`h${Math.min(level + 2, 6)}`, null, renderInline(text));
}
