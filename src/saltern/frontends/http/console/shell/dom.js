// Builds elements. A string always becomes a text node: nothing in the console parses markup.

const SVG = "http://www.w3.org/2000/svg";

/**
 * h("button", {class: "button", onclick}, "Text", child, [more])
 *
 * `on…` keys are listeners, `style` is an object of CSS properties, and the rest are attributes.
 * Null, undefined and false are left out, as attributes and as children.
 */
export function h(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** As `h`, for SVG. */
export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS(SVG, tag), attributes, children);
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (isAbsent(value)) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") {
      for (const entry of Object.entries(value)) element.style.setProperty(...entry);
    } else element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (!isAbsent(child)) element.append(child);
  return element;
}

function isAbsent(value) {
  return value === null || value === undefined || value === false;
}

/** Says something to a screen reader, and shows nothing. */
export function announce(text) {
  document.getElementById("announcer").replaceChildren(h("p", null, text));
}

/** For a status, where even the same text would be read aloud again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Words in the middle of the page, in place of what cannot be shown. Each line is a paragraph. */
export function statement(title, ...lines) {
  const paragraphs = lines.map((line) => h("p", null, line));
  return h("section", { class: "empty" }, h("h2", null, title), paragraphs);
}

/** What `moves` has for the key, which the browser then leaves alone. Alt-Left stays its Back. */
export function takeKey(event, moves) {
  const move = event.altKey || event.metaKey ? null : (moves[event.key] ?? null);
  if (move !== null) event.preventDefault();
  return move;
}
