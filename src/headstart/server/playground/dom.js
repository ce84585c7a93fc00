// Whatever a user, a model or the server wrote only ever becomes text nodes.

export const $ = (id) => document.getElementById(id);

export const count = (number) => number.toLocaleString("en");

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}
