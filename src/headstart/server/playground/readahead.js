// Has the server read the document, and the message so far, whenever the typing pauses.

import { json } from "./api.js";
import { $, count } from "./dom.js";

const PAUSE_MS = 250;

let pause, reading; // the timer, and what aborts the request

function say(text, { failed = false } = {}) {
  $("reading").textContent = text;
  $("reading").classList.toggle("failure", failed);
}

// Only a count of the tokens that are ready stays on show.
export function stop() {
  clearTimeout(pause);
  if (reading || $("reading").matches(".failure")) say("");
  reading?.abort();
  reading = undefined;
}

export function reset() {
  stop();
  say("");
}

// `request` gives the key and the body. `onError` gives the text to show, if any.
export function soon(request, onError) {
  clearTimeout(pause);
  pause = setTimeout(async () => {
    stop(); // the next request takes over whatever that one has read
    const { signal } = (reading = new AbortController());
    say("Reading ahead…");
    try {
      const { usage } = await json("v1/prefill", { ...request(), signal });
      say(`Read ahead: ${count(usage.prompt_tokens)} tokens are ready.`);
    } catch (error) {
      if (!signal.aborted) say(onError(error), { failed: true });
    }
    if (!signal.aborted) reading = undefined;
  }, PAUSE_MS);
}
