export function mount() {
  return { show() {}, hide() {} };
}
