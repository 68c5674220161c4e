// The Markdown inside a block: code, links, emphasis, escapes and line breaks. HTML stays text.

import { h } from "../shell/dom.js";
import { emphasize, Run } from "./emphasis.js";

const SYMBOL = new RegExp(
  [
    /\\[!-/:-@[-`{-~\n]/,
    /`+|\*+|_+|~+|!?\[|\]|\n/,
    /&(?:[a-z]{2,6}|#\d{1,7}|#[xX][\da-fA-F]{1,6});/,
    /<(?:https?|mailto):[^\s<>]{1,2048}>/,
    /\bhttps?:\/\/(?:[^\s<>()[\]`*"]|\([^\s<>()]{0,256}\)){1,2048}/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);
const TARGET =
  /\(\s{0,8}(?:<([^<>\n]{0,2048})>|((?:[^\s()\\]|\\\S|\([^\s()]{0,256}\)){0,2048}))(?:\s{1,8}(?:"[^"]{0,512}"|'[^']{0,512}'))?\s{0,8}\)/y;
const ENTITIES = new Map(
  Object.entries({ amp: "&", apos: "'", gt: ">", lt: "<", nbsp: "\xa0", quot: '"' }),
);

/** Gives strings and elements. */
export function renderInline(text) {
  const pieces = [];
  const brackets = []; // indexes in `pieces`
  const findTicks = tickFinder(text);
  let at = 0;

  function code(ticks) {
    const end = findTicks(ticks.length, at);
    if (end === undefined) return ticks;
    const inner = text.slice(at, end).replaceAll("\n", " ");
    at = end + ticks.length;
    const padded = inner.startsWith(" ") && inner.endsWith(" ") && inner.trim() !== "";
    return h("code", null, padded ? inner.slice(1, -1) : inner);
  }

  function closeBracket() {
    const start = brackets.pop();
    TARGET.lastIndex = at;
    const target = start !== undefined && TARGET.exec(text);
    const href = target && safeUrl((target[1] ?? target[2]).replace(/\\([^\w\s])/g, "$1"));
    if (!href) return "]";
    at = TARGET.lastIndex;
    brackets.length = 0; // links do not nest
    const [bracket, ...label] = pieces.splice(start);
    // An image is never fetched: its address could carry the conversation to another host.
    return link(href, [bracket === "![" && "Image: ", label.length ? emphasize(label) : href]);
  }

  function bareUrl(symbol) {
    let end = symbol.length;
    while (".,:;!?'_~".includes(symbol[end - 1])) end--;
    at -= symbol.length - end;
    return autolink(symbol.slice(0, end)) ?? symbol.slice(0, end);
  }

  function autolink(url) {
    const href = brackets.length === 0 && safeUrl(url);
    return href ? link(href, url) : null;
  }

  function read(symbol) {
    switch (symbol[0]) {
      case "\\":
        return symbol[1] === "\n" ? h("br") : symbol[1];
      case "\n":
        return h("br");
      case "`":
        return code(symbol);
      case "&":
        return entity(symbol.slice(1, -1)) ?? symbol;
      case "<":
        return autolink(symbol.slice(1, -1)) ?? symbol;
      case "h":
        return bareUrl(symbol);
      case "!":
      case "[":
        brackets.push(pieces.length);
        return symbol;
      case "]":
        return closeBracket();
      default:
        return new Run(text, at - symbol.length, at);
    }
  }

  for (let found; (SYMBOL.lastIndex = at), (found = SYMBOL.exec(text)); ) {
    if (found.index > at) pieces.push(text.slice(at, found.index));
    at = found.index + found[0].length;
    pieces.push(read(found[0]));
  }
  if (at < text.length) pieces.push(text.slice(at));
  return emphasize(pieces);
}

/** Finds the next run of exactly so many backticks. Each run is passed over once. */
function tickFinder(text) {
  const starts = new Map();
  for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
    if (!starts.has(run.length)) starts.set(run.length, []);
    starts.get(run.length).push(index);
  }
  return (length, from) => {
    const later = starts.get(length) ?? [];
    while (later.at(-1) < from) later.pop();
    return later.at(-1);
  };
}

function entity(name) {
  if (name[0] !== "#") return ENTITIES.get(name);
  const point = Number(`0${name.slice(1)}`);
  return point > 0 && point <= 0x10ffff ? String.fromCodePoint(point).toWellFormed() : "\ufffd";
}

/** Never to this server, which trusts a request from its own page: GET /terminate is a route. */
function safeUrl(text) {
  if (!/^(https?:\/\/|mailto:)/i.test(text) || !URL.canParse(text)) return null;
  const url = new URL(text);
  return url.origin === location.origin ? null : url.href;
}

function link(href, label) {
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
