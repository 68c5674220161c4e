// Asks for keys. One is checked with the server before it is kept, and is kept for this tab only.

import { send } from "./api.js";
import { closeButton, confirmed, openDialog } from "./dialog.js";
import { h } from "./dom.js";
import { forTab } from "./storage.js";

const API_KEY = { name: "API key", slot: "api-key", proof: "console.json" };
const ADMIN_KEY = { name: "Admin key", slot: "admin-key", proof: "server_info" };

/** The page that stands in for all others until the server takes a key. */
export function apiKeyPage(accepted) {
  const stale = forTab.get(API_KEY.slot) !== null;
  forTab.set(API_KEY.slot, null);
  return h(
    "section",
    { class: "card gate" },
    h("h2", null, stale ? "The server no longer takes your key" : "This server needs a key"),
    h("p", { class: "muted" }, "Its API key, a tenant's key or its admin key will do."),
    keyForm(API_KEY, accepted),
  );
}

/** Resolves to whether the user gave a working admin key. */
export function askForAdminKey() {
  return new Promise((resolve) => {
    const dialog = openDialog(
      "Enter the admin key",
      h("p", { class: "muted" }, "It is the server's ", h("code", null, "--admin-key"), "."),
      keyForm(ADMIN_KEY, () => dialog.close("accepted"), closeButton("Cancel")),
    );
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "accepted"));
  });
}

export function holdsKeys() {
  return [API_KEY, ADMIN_KEY].some(({ slot }) => forTab.get(slot) !== null);
}

/** Reloading also drops all that the keys have fetched. */
export function offerToForgetKeys() {
  const forget = async () => {
    for (const { slot } of [API_KEY, ADMIN_KEY]) forTab.set(slot, null);
    location.reload();
  };
  const effect = h("p", { class: "muted" }, "This also clears the conversation.");
  confirmed("Forget your keys?", effect, "Forget", forget);
}

function keyForm({ name, slot, proof }, accepted, ...buttons) {
  const problem = h("p", { id: `${slot}-problem`, class: "problem", role: "alert" });
  const input = h("input", {
    type: "password",
    autocomplete: "off",
    required: true,
    "aria-describedby": problem.id,
  });

  async function onsubmit(event) {
    event.preventDefault();
    problem.textContent = "";
    const key = input.value.trim();
    try {
      await send(proof, key);
    } catch (error) {
      problem.textContent = error.status === 401 ? "That key is wrong." : error.message;
      input.ariaInvalid = "true";
      input.focus();
      input.select();
      return;
    }
    forTab.set(slot, key);
    accepted();
  }

  return h(
    "form",
    { class: "stack", onsubmit },
    h("label", { class: "field" }, name, input),
    problem,
    h("p", { class: "muted small" }, "It is kept for this tab only."),
    h("div", { class: "row end" }, buttons, h("button", { class: "button primary" }, "Unlock")),
  );
}
