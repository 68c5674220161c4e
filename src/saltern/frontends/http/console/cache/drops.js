// Evict and reset, each behind a confirmation. They resolve to what was done, or to null.

import { h, openDialog } from "../shell/dom.js";
import { blocksText, count, facts, name, namespaceText } from "./words.js";

const EFFECT = "Running requests go on, and later ones compute these prefixes again.";

export function evict(api, namespace) {
  const { tenant, salt, size } = namespace;
  const content = [
    facts(
      ["Tenant", name("tenant", tenant)],
      ["Salt", name("salt", salt)],
      ["Blocks", count(size)],
    ),
    h(
      "p",
      { class: "muted" },
      `Only this tenant and salt are dropped, from memory and disk. ${EFFECT}`,
    ),
  ];
  return confirmed("Evict this namespace?", content, "Evict", async () => {
    const { blocks } = await api.json("kv_cache/evict", {
      admin: true,
      body: { tenant, cache_salt: salt },
    });
    return `Evicted ${blocksText(blocks)} of ${namespaceText(namespace)}.`;
  });
}

export function reset(api) {
  const content = h(
    "p",
    { class: "muted" },
    `Every tenant's blocks are dropped, from memory and disk. ${EFFECT}`,
  );
  return confirmed("Reset the whole cache?", content, "Reset", async () => {
    const { blocks } = await api.json("reset_prefix_cache", { admin: true, method: "POST" });
    return `Dropped ${blocksText(blocks)}.`;
  });
}

function confirmed(title, content, verb, act) {
  const problem = h("p", { class: "problem", role: "alert" });
  const cancel = h(
    "button",
    { class: "button", autofocus: true, onclick: () => dialog.close() },
    "Cancel",
  );
  const confirm = h("button", { class: "button cache-confirm" }, verb);
  const dialog = openDialog(
    title,
    content,
    problem,
    h("div", { class: "row end" }, cancel, confirm),
  );
  return new Promise((resolve) => {
    let acting = null; // once sent, it happens even if the dialog is closed
    confirm.addEventListener("click", async () => {
      if (acting) return;
      [problem.textContent, cancel.textContent, confirm.ariaDisabled] = ["", "Close", "true"];
      try {
        await (acting = act());
        dialog.close();
      } catch (error) {
        [acting, problem.textContent, confirm.ariaDisabled] = [null, error.message, null];
      }
    });
    dialog.addEventListener("close", () =>
      resolve(acting?.catch((error) => error.message) ?? null),
    );
  });
}
