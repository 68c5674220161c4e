// What is known of one block.

import { h } from "../shell/dom.js";
import { literal } from "../shell/literal.js";
import { count, counted } from "../shell/numbers.js";
import { LEVELS, facts, name, swatch } from "./words.js";

const HINT =
  "Each square is a block of a cached prefix. Choose one to see its prefix and its text.";

export class Details {
  #api;
  #body = h("div", { class: "stack" });
  #drawn = null;

  constructor(api) {
    this.#api = api;
    this.element = h(
      "section",
      { class: "card cache-details", "aria-label": "Block" },
      h("h3", null, "Block"),
      this.#body,
    );
  }

  draw(block) {
    const drawn = block ? [block.hash, block.level, block.children].join() : "";
    if (drawn === this.#drawn) return;
    this.#drawn = drawn;
    this.#body.replaceChildren(block ? this.#facts(block) : h("p", { class: "muted small" }, HINT));
  }

  #facts({ hash, namespace, parent, depth, children, level, tokens, adapter, media }) {
    const first = depth * tokens.length;
    const medium = ({ modality, uuid }) =>
      h("div", null, `${modality} `, uuid !== null && literal(uuid));
    return facts(
      ["Tenant", name("tenant", namespace.tenant)],
      ["Salt", [swatch(namespace), name("salt", namespace.salt)]],
      ["Level", LEVELS[level]],
      ["Tokens", `${count(first + 1)} to ${count(first + tokens.length)} of its prefix`],
      ["Hash", h("code", null, hash)],
      ["Parent", parent ? h("code", null, parent.hash) : "None: a prefix starts here"],
      ["Children", counted(children, "block")],
      adapter !== null && ["Adapter", literal(adapter)],
      media !== null && ["Media", media.map(medium)],
      ["Text", this.#text(tokens)],
    );
  }

  /** It is somebody's prompt, so it is shown only when asked for. */
  #text(tokens) {
    const place = h("div", { tabindex: -1 });
    const onclick = async () => {
      try {
        const { prompt } = await this.#api.json("detokenize", { admin: true, body: { tokens } });
        place.replaceChildren(literal(prompt));
      } catch (error) {
        place.replaceChildren(h("span", { class: "problem" }, error.message));
      }
      place.focus();
    };
    place.append(h("button", { class: "cache-link", onclick }, "Show the text"));
    return place;
  }
}
