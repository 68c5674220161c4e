// Evict and reset, each behind a confirmation. They resolve to what was done, or to null.

import { confirmed } from "../shell/dialog.js";
import { h } from "../shell/dom.js";
import { count, counted } from "../shell/numbers.js";
import { facts, name, namespaceText } from "./words.js";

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
    return `Evicted ${counted(blocks, "block")} of ${namespaceText(namespace)}.`;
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
    return `Dropped ${counted(blocks, "block")}.`;
  });
}
