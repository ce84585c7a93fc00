// The turns on the page. A chat's history is read from them, so the two cannot differ.

import { $ } from "./dom.js";

export const turns = [];

const log = $("turns");
let follows = true; // the newest text, until the reader scrolls up
let lastTop = 0;

function follow() {
  if (follows) log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
}

// A turn grows as it streams, and the log shrinks for an error or a phone's keyboard.
const sizes = new ResizeObserver(follow);
sizes.observe(log);

log.onscroll = () => {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < 4) follows = true;
  else if (log.scrollTop < lastTop) follows = false;
  lastTop = log.scrollTop;
};

export function add(turn) {
  turns.push(turn);
  log.append(turn.root);
  sizes.observe(turn.root);
  follows = true;
  follow();
}

export function remove(turn) {
  if (!turns.includes(turn)) return;
  turns.splice(turns.indexOf(turn), 1);
  sizes.unobserve(turn.root);
  turn.root.remove();
  $("alternatives").hidden = true;
}

export function history() {
  return turns
    .filter((turn) => turn.isRemembered)
    .flatMap(({ question, text }) => [
      { role: "user", content: question },
      { role: "assistant", content: text },
    ]);
}
