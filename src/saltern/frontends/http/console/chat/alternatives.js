// The card that shows what else the model might have said at a token. The page has one.

import { h } from "../shell/dom.js";
import { percent } from "../shell/numbers.js";

const MARGIN_PX = 8;

const card = h("div", { id: "alternatives", class: "card", role: "tooltip", hidden: true });
let anchor = null;

/** `tokens` are several if together they spell one character. */
export function showAlternatives(mark, tokens) {
  hideAlternatives();
  anchor = mark;
  mark.setAttribute("aria-describedby", card.id);
  const shared = `${tokens.length} tokens spell ${spelled(mark.textContent)}`;
  card.replaceChildren(tokens.length > 1 ? h("p", null, shared) : "", ...tokens.map(ranking));
  card.hidden = false;
  place();
}

export function hideAlternatives() {
  anchor?.removeAttribute("aria-describedby");
  anchor = null;
  card.hidden = true;
}

function ranking(chosen) {
  const tokens = [...chosen.top_logprobs];
  let at = tokens.findIndex((each) => each.token === chosen.token);
  if (at < 0) at = tokens.push(chosen) - 1;
  const row = ({ token, logprob }, index) =>
    h(
      "li",
      { class: index === at && "chosen", style: { "--share": `${100 * Math.exp(logprob)}%` } },
      h("code", null, spelled(token)),
      index === at && h("span", { class: "unseen" }, "(chosen)"),
      h("span", { class: "number" }, percent(Math.exp(logprob))),
    );
  return h("ol", null, tokens.map(row));
}

function spelled(token) {
  return token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");
}

function place() {
  if (anchor === null) return;
  const [mark, { width, height }] = [anchor.getBoundingClientRect(), card.getBoundingClientRect()];
  const below = mark.bottom + MARGIN_PX;
  const top = below + height < innerHeight ? below : mark.top - MARGIN_PX - height;
  const left = Math.min(mark.left, anchor.parentNode.getBoundingClientRect().right - width);
  card.style.translate = `${Math.max(MARGIN_PX, left)}px ${Math.max(MARGIN_PX, top)}px`;
}

function dismiss(event) {
  if (event.key !== "Escape" || anchor === null) return;
  event.stopPropagation(); // or it would also stop the answer
  hideAlternatives();
}

document.getElementById("main").append(card);
document.addEventListener("scroll", place, true);
document.addEventListener("keydown", dismiss, true);
document.addEventListener("pointerdown", (event) => event.target !== anchor && hideAlternatives());
