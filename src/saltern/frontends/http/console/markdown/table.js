// GitHub's tables.

import { h } from "../shell/dom.js";
import { renderInline } from "./inline.js";

const MAX_COLUMNS = 64; // short rows are padded, so the cells could far outnumber the characters

/** Each column's alignment, or null unless `rule` makes `header` the head of a table. */
export function tableColumns(header, rule) {
  if (!/^[-|: \t]+$/.test(rule) || !rule.includes("|") || !header.includes("|")) return null;
  const marks = cells(rule);
  if (marks.length > MAX_COLUMNS || marks.length !== cells(header).length) return null;
  if (!marks.length || !marks.every((mark) => /^:?-+:?$/.test(mark))) return null;
  return marks.map((mark) => {
    if (mark.endsWith(":")) return mark.startsWith(":") ? "center" : "right";
    return mark.startsWith(":") ? "left" : null;
  });
}

export function tableRow(tag, text, columns) {
  const texts = cells(text);
  const cell = (align, index) => h(tag, { class: align }, renderInline(texts[index] ?? ""));
  return h("tr", null, columns.map(cell));
}

function cells(text) {
  const parts = text.trim().split(/(?<!\\)\|/);
  if (parts[0] === "") parts.shift();
  if (parts.at(-1) === "") parts.pop();
  return parts.map((part) => part.trim().replaceAll("\\|", "|"));
}
