// The images that wait to be sent with the next message.

import { h } from "../shell/dom.js";
import { iconButton } from "../shell/icons.js";

const MAX_MIB = 47; // as base64, more would not fit in a request's 64 MiB

export function thumbnail({ name, url }) {
  return h("img", { class: "thumbnail", src: url, alt: name });
}

export class Attachments {
  element = h("ul", { class: "attachments", "aria-label": "Attached images" });
  #images = new Map(); // by their element
  #changed;

  constructor(changed) {
    this.#changed = changed;
  }

  get images() {
    return [...this.#images.values()];
  }

  /** Resolves to a sentence for each file that was not taken. */
  async read(files) {
    const refusals = [];
    for (const file of files) {
      try {
        this.add({ name: file.name, url: await dataUrl(file) });
      } catch (error) {
        refusals.push(`${file.name} ${error.message}.`);
      }
    }
    return refusals;
  }

  add(image) {
    const remove = iconButton("close", `Remove ${image.name}`, () => {
      this.#images.delete(item);
      item.remove();
      this.#changed();
    });
    const item = this.element.appendChild(h("li", null, thumbnail(image), remove));
    this.#images.set(item, image);
    this.#changed();
  }

  clear() {
    this.#images.clear();
    this.element.replaceChildren();
  }
}

function dataUrl(file) {
  if (!file.type.startsWith("image/")) throw new Error("is not an image");
  if (file.size > MAX_MIB * 2 ** 20) throw new Error(`is larger than ${MAX_MIB} MiB`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("cannot be read"));
    reader.readAsDataURL(file);
  });
}
