// Has the server prefill the document, and the message so far, whenever the typing pauses.

import { json } from "./api.js";
import { $, count } from "./dom.js";

const PAUSE_MS = 250;

let pause, prefilling; // the timer, and what aborts the request

function say(text, { failed = false } = {}) {
  $("prefill-status").textContent = text;
  $("prefill-status").classList.toggle("failure", failed);
}

// Only a count of the tokens that are ready stays on show.
export function stop() {
  clearTimeout(pause);
  if (prefilling || $("prefill-status").matches(".failure")) say("");
  prefilling?.abort();
  prefilling = undefined;
}

export function reset() {
  stop();
  say("");
}

// `request` gives the key and the body. `onError` gives the text to show, if any.
export function soon(request, onError) {
  clearTimeout(pause);
  pause = setTimeout(async () => {
    stop(); // the next request takes over whatever that one has computed
    const { signal } = (prefilling = new AbortController());
    say("Prefilling…");
    try {
      const { usage } = await json("v1/prefill", { ...request(), signal });
      say(`Prefilled: ${count(usage.prompt_tokens)} tokens are ready.`);
    } catch (error) {
      if (!signal.aborted) say(onError(error), { failed: true });
    }
    if (!signal.aborted) prefilling = undefined;
  }, PAUSE_MS);
}
