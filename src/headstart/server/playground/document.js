// The document: opening a file as that, and showing which of its passages a skimmed answer read.

import { $, element } from "./dom.js";
import { Problem } from "./problems.js";

const UTF_16 = { "255,254": "utf-16le", "254,255": "utf-16be" }; // by the byte order mark
const MAX_FILE_BYTES = 2 ** 26; // a text box that large would freeze the page

const view = $("passages");
let current = 0; // the passage that was scrolled to

// UTF-8, unless a byte order mark says UTF-16. The text box itself turns CRLF into LF.
export async function readFile(file) {
  if (file.size > MAX_FILE_BYTES) throw new Problem(`${file.name} is larger than 64 MB. Open a part of it.`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  try {
    const text = new TextDecoder(UTF_16[bytes.subarray(0, 2)] ?? "utf-8", { fatal: true }).decode(bytes);
    if (!text.includes("\0")) return text;
  } catch {
    // as below
  }
  throw new Problem(`${file.name} is not Unicode text. Save it as plain text, in UTF-8.`);
}

// The server counts code points, and JavaScript counts two units for some, such as an emoji.
function unitsFinder(text) {
  let [points, units] = [0, 0];
  return (offset) => {
    for (; points < offset && units < text.length; points += 1) units += text.codePointAt(units) > 0xffff ? 2 : 1;
    return units;
  };
}

// Takes the place of the text box, which cannot highlight. The spans are in order.
export function highlight(spans) {
  const text = $("document").value;
  const unitsAt = unitsFinder(text);
  let done = 0;
  view.replaceChildren();
  for (const span of spans) {
    const [start, end] = [unitsAt(span.start), unitsAt(span.end)];
    view.append(text.slice(done, start), element("mark", text.slice(start, end)));
    done = end;
  }
  view.append(text.slice(done));
  setHighlighted(true);
  scrollTo(0);
}

export function edit() {
  view.replaceChildren();
  setHighlighted(false);
}

function setHighlighted(isOn) {
  for (const id of ["passages", "next-passage", "edit-document"]) $(id).hidden = !isOn;
  $("document").hidden = isOn;
}

function scrollTo(index) {
  const marks = view.children;
  if (!marks.length) return;
  current = index % marks.length;
  view.scrollTop = marks[current].offsetTop - view.clientHeight / 4;
  $("next-passage").textContent = `Passage ${current + 1} of ${marks.length}`;
}

$("next-passage").onclick = () => scrollTo(current + 1);
view.closest("details").ontoggle = () => scrollTo(current); // nothing scrolls while it is closed
$("edit-document").onclick = () => {
  edit();
  $("document").focus();
};
