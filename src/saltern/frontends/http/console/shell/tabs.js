// The tabs, and the panels behind them. A panel is a folder with `panel.js` and `panel.css`, which
// load when it is first shown. Its `mount(root, shell)` returns {show(), hide()}, or null.

import { h, takeKey } from "./dom.js";

const TITLES = { chat: "Chat", live: "Live", cache: "Cache" };
const NAMES = Object.keys(TITLES);

export class Tabs {
  #tabs = new Map();
  #shell = null;
  #covered = true;
  #shown = null; // the panel whose `show` was called last, and not yet its `hide`

  constructor(list, main) {
    for (const name of NAMES) {
      const button = h(
        "button",
        {
          id: `tab-${name}`,
          role: "tab",
          "aria-controls": `panel-${name}`,
          onclick: () => (location.hash = name),
          onkeydown: (event) => this.#step(event, name),
        },
        TITLES[name],
      );
      const root = h("section", {
        id: `panel-${name}`,
        class: `panel panel-${name}`,
        role: "tabpanel",
        "aria-labelledby": button.id,
      });
      list.append(button);
      main.append(root);
      this.#tabs.set(name, { button, root, panel: null, loading: false });
    }
    window.addEventListener("hashchange", () => this.#update());
    this.#update();
  }

  start(shell) {
    this.#shell = shell;
    this.#load("live", this.#tabs.get("live")); // its charts also cover the time on other tabs
    this.#update();
  }

  /** While something else has the page, no panel is shown. Each keeps its state. */
  cover(covered) {
    this.#covered = covered;
    this.#update();
  }

  /** Hides the panel and shows it again, so that it makes its calls afresh. */
  refresh() {
    this.#show(null);
    this.#update();
  }

  #update() {
    const current = NAMES.find((name) => location.hash === `#${name}`) ?? NAMES[0];
    const open = this.#shell !== null && !this.#covered;
    document.title = `${TITLES[current]} · saltern`;
    for (const [name, { button, root }] of this.#tabs) {
      button.ariaSelected = String(name === current);
      button.tabIndex = name === current ? 0 : -1;
      root.hidden = !open || name !== current;
    }
    const tab = this.#tabs.get(current);
    this.#show(open ? tab.panel : null);
    if (open && !tab.loading) this.#load(current, tab);
  }

  #show(panel) {
    if (panel === this.#shown) return;
    this.#shown?.hide();
    this.#shown = panel;
    panel?.show();
  }

  async #load(name, tab) {
    tab.loading = true;
    const folder = new URL(`../${name}/`, import.meta.url);
    let module;
    try {
      [module] = await Promise.all([import(`${folder}panel.js`), addStyle(`${folder}panel.css`)]);
    } catch (error) {
      const text = "This tab could not be loaded. Check that the server is up, and reload the page.";
      tab.root.append(h("p", { class: "notice danger", role: "alert" }, text));
      throw error;
    }
    tab.panel = module.mount(tab.root, this.#shell);
    this.#update();
  }

  #step(event, name) {
    const [at, count] = [NAMES.indexOf(name), NAMES.length];
    const moves = { ArrowLeft: at + count - 1, ArrowRight: at + 1, Home: 0, End: count - 1 };
    const move = takeKey(event, moves);
    if (move === null) return;
    const next = NAMES[move % count];
    location.hash = next;
    this.#tabs.get(next).button.focus();
  }
}

function addStyle(href) {
  return new Promise((onload, onerror) => {
    document.head.append(h("link", { rel: "stylesheet", href, onload, onerror }));
  });
}
