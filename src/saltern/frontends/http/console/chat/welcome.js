// What the tab shows before the first message, and in place of a chat that the model cannot have.

import { ROOT } from "../shell/api.js";
import { h, statement } from "../shell/dom.js";
import { count } from "../shell/numbers.js";

const EXAMPLES = [
  "Explain how sea salt is made, in three steps.",
  "Write a Python function that checks for a palindrome.",
  "Write a short poem about the tide.",
  "Give me five names for a coastal bakery.",
];
const ROUTES = {
  generator: "v1/completions",
  embedder: "v1/embeddings",
  cross_encoder: "v1/rerank",
  transcriber: "v1/audio/transcriptions",
};

export function welcome(server, send) {
  const example = (text) =>
    h("button", { class: "card", onclick: () => send({ text, images: [] }) }, text);
  const inputs = server.modalities.includes("image") ? "text and images" : "text";
  return h(
    "section",
    { class: "empty welcome" },
    h("img", { src: new URL("console/logo.svg", ROOT), alt: "", width: 40, height: 40 }),
    h("h2", null, server.model),
    h("p", null, `Takes ${inputs}, in a context of ${count(server.max_model_len)} tokens.`),
    h("div", { class: "examples" }, EXAMPLES.map(example)),
    h("p", { class: "small" }, "OpenAI's clients connect to ", address("v1")),
  );
}

/** Null if the model can chat. */
export function cannotChat({ model, kind, kind_name, has_chat_template }) {
  const generates = kind === "generator";
  if (generates && has_chat_template) return null;
  const reason = generates
    ? [`${model} has no chat template. Give it one with `, h("code", null, "--chat-template"), "."]
    : `${model} is ${kind_name}.`;
  return statement("This model cannot chat", reason, ["It answers at ", address(ROUTES[kind])]);
}

function address(path) {
  return h("code", null, new URL(path, ROOT).href);
}
