// Light or dark: the system's choice, unless the user has picked the other.

import { h } from "./dom.js";
import { icon, iconButton } from "./icons.js";
import { forBrowser } from "./storage.js";

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = () => (systemIsDark.matches ? "dark" : "light");
const root = document.documentElement;

function apply() {
  root.dataset.theme = forBrowser.get("theme") ?? systemTheme();
  window.dispatchEvent(new Event("themechange"));
}

export function themeButton() {
  const other = () => (root.dataset.theme === "dark" ? "light" : "dark");
  const button = iconButton("moon", "", () => {
    forBrowser.set("theme", other() === systemTheme() ? null : other());
    apply();
  });
  const draw = () => {
    button.replaceChildren(icon(other() === "dark" ? "moon" : "sun"));
    button.title = button.ariaLabel = `Use the ${other()} theme`;
  };
  window.addEventListener("themechange", draw);
  draw();
  return button;
}

/** What a custom property such as "--accent" comes to in this theme, for a canvas. */
export function resolveColor(name) {
  const probe = document.body.appendChild(h("i", { style: { color: `var(${name})` } }));
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

systemIsDark.addEventListener("change", apply);
apply();
