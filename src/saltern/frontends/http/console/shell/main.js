// Starts the console: waits for the model, gets a key if one is needed, and opens the tabs.

import { Api } from "./api.js";
import { h, setText, statement } from "./dom.js";
import { iconButton } from "./icons.js";
import { apiKeyPage, askForAdminKey, holdsKeys, offerToForgetKeys } from "./keys.js";
import { pause } from "./pause.js";
import { Tabs } from "./tabs.js";
import { themeButton } from "./theme.js";

const RETRY_MS = 1000;

const main = document.getElementById("main");
const cover = main.appendChild(h("div", { class: "cover" }));
const tabs = new Tabs(document.getElementById("tabs"), main);
const modelName = h("span", { class: "model-name" });
const forgetButton = iconButton("key", "Forget keys", offerToForgetKeys);
const api = new Api(askForApiKey);
let askingForKey = null; // calls that are refused together share one question

/** Puts a page in the place of the panels, or with null takes it away. */
function coverWith(page) {
  cover.replaceChildren(page ?? "");
  cover.hidden = page === null;
  forgetButton.hidden = !holdsKeys();
  tabs.cover(page !== null);
}

function askForApiKey() {
  askingForKey ??= new Promise((accepted) => {
    coverWith(apiKeyPage(accepted));
    cover.querySelector("input").focus();
  }).then(() => {
    askingForKey = null;
    coverWith(null);
  });
  return askingForKey;
}

async function waitForServer() {
  const reason = h("h2");
  const page = h(
    "section",
    { class: "empty", role: "status" },
    h("span", { class: "spinner" }),
    reason,
    h("p", null, "The console opens by itself when the server is ready."),
  );
  for (;;) {
    try {
      return await api.json("console.json");
    } catch (error) {
      setText(reason, error.message);
      if (!page.isConnected) coverWith(page);
    }
    await pause(RETRY_MS);
  }
}

/** Resolves to whether a key was given. If so, the panel has been hidden and shown again. */
async function askAdminKey() {
  if (!(await askForAdminKey())) return false;
  forgetButton.hidden = false;
  tabs.refresh();
  return true;
}

/** What a panel shows in place of `what`, once an operator's route has answered 401 or 403. */
function adminNeeded(server, what) {
  const remedy = server.has_admin_key
    ? h("button", { class: "button primary", onclick: askAdminKey }, "Enter the admin key")
    : ["This server has none. Start it with ", h("code", null, "--admin-key"), "."];
  return statement(`${what} needs the admin key`, remedy);
}

document.getElementById("tools").append(modelName, forgetButton, themeButton());
coverWith(null);
const server = await waitForServer();
modelName.textContent = server.model;
modelName.title = `${server.model}, on saltern ${server.version}`;
coverWith(null);
tabs.start({ api, server, askAdminKey, adminNeeded: (what) => adminNeeded(server, what) });
