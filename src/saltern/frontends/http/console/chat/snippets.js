// A request as a curl command or a Python program. A key is named, and never written out.

import { ROOT } from "../shell/api.js";
import { copyButton } from "../shell/copy.js";
import { closeButton, openDialog } from "../shell/dialog.js";
import { h } from "../shell/dom.js";

const KEY_VARIABLE = "SALTERN_API_KEY";
const NOT_OPENAIS = ["enable_thinking", "min_p", "repetition_penalty", "top_k"];
const WRITERS = { curl, Python: python };

export function showSnippets(request, keyNeeded) {
  let snippet;
  const code = h("code");
  const show = (chosen) => {
    snippet = WRITERS[chosen](request, keyNeeded);
    code.textContent = snippet.replace(/(;base64,[\w+/]{24})[\w+/=]+/g, "$1…"); // copied in full
    for (const each of buttons) each.ariaPressed = String(each.textContent === chosen);
  };
  const buttons = Object.keys(WRITERS).map((name) =>
    h("button", { class: "button quiet", onclick: () => show(name) }, name),
  );
  show("curl");
  const dialog = openDialog(
    "Copy as curl or Python",
    h(
      "figure",
      { class: "code" },
      h("figcaption", null, h("div", null, buttons), copyButton("Copy", () => snippet)),
      h("pre", { tabindex: 0 }, code),
    ),
    keyNeeded && h("p", { class: "muted small" }, `Set ${KEY_VARIABLE} to your key first.`),
    h("div", { class: "row end" }, closeButton("Close")),
  );
  dialog.classList.add("snippets");
}

/** A here-document needs no quoting, and may be longer than an argument can. */
function curl(request, keyNeeded) {
  const url = new URL("v1/chat/completions", ROOT).href.replaceAll("'", "%27");
  return [
    `curl -sS '${url}' \\`,
    ...(keyNeeded ? [`  -H "Authorization: Bearer $${KEY_VARIABLE}" \\`] : []),
    "  -H 'Content-Type: application/json' \\",
    "  --data-binary @- <<'JSON'",
    JSON.stringify(request, null, 2),
    "JSON\n",
  ].join("\n");
}

function python(request, keyNeeded) {
  const fields = Object.entries(request).filter(([name]) => !NOT_OPENAIS.includes(name));
  const extra = Object.entries(request).filter(([name]) => NOT_OPENAIS.includes(name));
  if (extra.length) fields.push(["extra_body", Object.fromEntries(extra)]);
  const key = keyNeeded ? `os.environ["${KEY_VARIABLE}"]` : '"none"';
  return [
    ...(keyNeeded ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(new URL("v1", ROOT).href)}, api_key=${key})`,
    "reply = client.chat.completions.create(",
    ...fields.map(([name, value]) => `    ${name}=${literal(value, "    ")},`),
    ")",
    "for choice in reply.choices:",
    "    print(choice.message.content)\n",
  ].join("\n");
}

/** JSON's strings and numbers are Python's too. An array has a line for each element. */
function literal(value, indent) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  if (Array.isArray(value)) {
    const inner = `${indent}    `;
    return `[\n${value.map((each) => `${inner}${literal(each, inner)},\n`).join("")}${indent}]`;
  }
  const pair = ([name, each]) => `${JSON.stringify(name)}: ${literal(each, indent)}`;
  return `{${Object.entries(value).map(pair).join(", ")}}`;
}
