// Keeps what was typed over a reload, for as long as the tab is open. The API key is not kept.
// The fields have autocomplete="off", or the browser would restore them after the page has drawn them.

import { $ } from "./dom.js";

// The largest come last, so that only they are lost if the storage is full.
const FIELDS = ["max-tokens", "temperature", "skim", "constraint-kind", "constraint", "prompt", "document"];

const entry = (name) => `headstart${location.pathname}${name}`;

// A browser may be set to forbid storage, and then the page works without it.
function read(name) {
  try {
    return JSON.parse(sessionStorage.getItem(entry(name)));
  } catch {
    return null;
  }
}

function write(name, value) {
  try {
    sessionStorage.removeItem(entry(name)); // an older value must not stand in for one that does not fit
    sessionStorage.setItem(entry(name), JSON.stringify(value ?? null));
  } catch (error) {
    console.warn(`A reload will not keep the ${name}.`, error);
  }
}

export function save({ model, turns }) {
  write("model", model);
  write("mode", $("mode").querySelector(":checked").id);
  for (const id of FIELDS) write(id, $(id).value);
  write("turns", turns);
}

// Fills in the fields, and returns the rest.
export function restore() {
  for (const id of FIELDS) $(id).value = read(id) ?? $(id).value;
  $(read("mode") ?? "chat").checked = true;
  return { model: read("model"), turns: read("turns") ?? [] };
}
