import { h } from "./dom.js";

/** Shows a modal dialog, which leaves the page once it is closed. */
export function openDialog(title, ...content) {
  const dialog = h(
    "dialog",
    { class: "card", "aria-label": title, onclose: () => dialog.remove() },
    h("h2", null, title),
    content,
  );
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export function closeButton(label) {
  const onclick = (event) => event.target.closest("dialog").close();
  return h("button", { type: "button", class: "button", onclick }, label);
}

/** Asks before `act`, which cannot be undone. Resolves to what that gave, or to null. */
export function confirmed(title, content, verb, act) {
  const problem = h("p", { class: "problem", role: "alert" });
  const cancel = Object.assign(closeButton("Cancel"), { autofocus: true });
  const confirm = h("button", { class: "button grave" }, verb);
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
