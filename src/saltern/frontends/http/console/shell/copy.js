import { announce, h } from "./dom.js";
import { icon, iconButton } from "./icons.js";

const CONFIRM_MS = 1500;

/** A button that copies what `read` gives at the time of the click. */
export function copyButton(label, read) {
  const button = iconButton("copy", label, async () => {
    const copied = await copy(read(), button);
    announce(copied ? "Copied." : "The browser refused to copy.");
    button.replaceChildren(icon(copied ? "check" : "close"));
    setTimeout(() => button.replaceChildren(icon("copy")), CONFIRM_MS);
  });
  return button;
}

async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Plain HTTP has no clipboard API. Beside the button, since a dialog makes the rest inert.
    const style = { "white-space": "pre" }; // or indentation would not be copied
    const field = h("textarea", { class: "unseen", readonly: true, style });
    field.value = text;
    button.after(field);
    field.focus({ preventScroll: true });
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    button.focus();
    return copied;
  }
}
