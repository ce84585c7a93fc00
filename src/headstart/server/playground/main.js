// Sends each message, and connects the controls to the rest.

import { events, pieceOf, Unreachable } from "./api.js";
import { Connection } from "./connection.js";
import * as conversation from "./conversation.js";
import * as passages from "./document.js";
import { $ } from "./dom.js";
import * as form from "./form.js";
import * as problems from "./problems.js";
import * as prefill from "./prefill.js";
import { restore, save } from "./saved.js";
import { Turn } from "./turn.js";

const STREAMED = { stream: true, stream_options: { include_usage: true }, return_timings: true, return_progress: true };
const REFUSED = [400, 401, 403, 404, 413]; // the same request would fail again

const narrow = matchMedia("(width < 48rem)");
const touch = matchMedia("(pointer: coarse)");
const saved = restore();
const connection = new Connection({ model: saved.model, onChange: modelChanged });
let answering; // what aborts the answer

function explain(error) {
  const hasHistory = form.isChat() && conversation.history().length;
  return problems.explain(error, { context: connection.context, clear: hasHistory && clear });
}

// Whether the server may have gone, or come back with other models or keys.
const concernsConnection = (error) => error instanceof Unreachable || error.loading || [401, 404].includes(error.status);

function modelChanged() {
  form.setDefaultSkim(connection.skim);
  prefillSoon();
}

// What is read of a skimmed document depends on the question, so nothing can be prefilled.
function prefillSoon() {
  if (!$("document").value || !connection.isReady || form.skimTokens() > 0) return prefill.reset();
  if (answering) return;
  prefill.soon(
    () => ({ key: form.key(), body: form.promptFor($("prompt").value, conversation.history()) }),
    (error) => {
      if (!concernsConnection(error)) return explain(error).message;
      connection.check();
      return "";
    },
  );
}

function setAnswering(controller) {
  answering = controller;
  [$("send").disabled, $("stop").disabled] = [Boolean(controller), !controller];
}

// On a touch screen, the keyboard would cover the answer.
function restFocus() {
  if (touch.matches) $("prompt").blur();
  else $("prompt").focus();
}

// Sends the message box's text, or else the question of a turn to retry.
async function send(retried) {
  const question = retried?.question ?? $("prompt").value;
  if (answering || !question.trim()) return;
  let request;
  try {
    request = form.requestFor(question, conversation.history());
  } catch (error) {
    return problems.show("request", explain(error));
  }
  const turn = new Turn({ question, isChat: form.isChat(), request, onRetry: send });
  const staysInBox = !retried && !turn.isChat; // a prompt to complete is usually edited and sent again
  if (retried) conversation.remove(retried);
  else if (!staysInBox) $("prompt").value = "";
  if (narrow.matches) for (const section of document.querySelectorAll("details")) section.open = false;
  conversation.add(turn);
  problems.show("request", undefined);
  prefill.stop();
  passages.edit();
  restFocus();
  setAnswering(new AbortController());
  try {
    turn.end({ note: await stream(request, turn) });
    if (!connection.isReady) connection.check();
  } catch (error) {
    if (answering.signal.aborted) turn.end({ note: "stopped" });
    else fail(turn, error, staysInBox);
  }
  setAnswering(undefined);
  if (!problems.shown()) prefillSoon();
}

// Returns a note on how the answer ended.
async function stream({ path, body }, turn) {
  const logprobs = turn.isChat ? { logprobs: true, top_logprobs: 5 } : { logprobs: 5 };
  const options = { key: form.key(), body: { ...body, ...logprobs, ...STREAMED }, signal: answering.signal };
  let ending, usage;
  for await (const event of events(path, options)) {
    if (event.skim) showSkim(turn, event.skim, body.documents?.[0]);
    if (event.prompt_progress) turn.showProgress(event.prompt_progress);
    if (event.choices.length) turn.add(pieceOf(event.choices[0]));
    if (event.timings) turn.showTimings(event.timings, (usage = event.usage));
    ending = event.choices[0]?.finish_reason ?? ending;
  }
  if (ending !== "length") return "";
  return usage.total_tokens >= connection.context ? "the context is full" : "reached the limit";
}

function showSkim(turn, skim, sent) {
  const spans = skim.spans.filter(({ source }) => source === "documents[0]");
  if (!spans.length || sent !== $("document").value) return turn.showSkim(skim);
  passages.highlight(spans);
  turn.showSkim(skim, () => {
    $("passages").closest("details").open = true;
    passages.highlight(spans);
    $("passages").focus();
  });
}

async function openFile() {
  const [file] = $("file").files;
  if (!file) return;
  try {
    $("document").value = await passages.readFile(file);
    $("document").dispatchEvent(new Event("input", { bubbles: true }));
  } catch (error) {
    problems.show("request", explain(error));
  }
  $("file").value = ""; // or the same file could not be opened again
}

function documentChanged() {
  prefill.reset();
  passages.edit();
  for (const turn of conversation.turns) turn.forgetPassages();
}

// A refused question goes back into the box, to be changed. Any other keeps its turn, to be retried.
function fail(turn, error, isInBox) {
  if (REFUSED.includes(error.status)) {
    conversation.remove(turn);
    const typed = $("prompt").value;
    if (!typed) $("prompt").value = turn.question;
    else if (!isInBox) $("prompt").setRangeText(`${turn.question}\n`, 0, 0);
    problems.show("request", explain(error));
  } else {
    turn.end({ failure: error.message });
  }
  if (concernsConnection(error)) connection.check();
}

function stop() {
  answering?.abort();
  restFocus();
}

function clear() {
  stop();
  for (const turn of [...conversation.turns]) conversation.remove(turn);
  problems.show("request", undefined);
  passages.edit();
  prefill.reset();
  prefillSoon();
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) send();
};
$("buttons").onmousedown = (event) => event.preventDefault(); // so the message box keeps the focus
$("stop").onclick = stop;
$("clear").onclick = clear;
$("open-file").onclick = () => $("file").click();
$("file").onchange = openFile;
$("key").onchange = () => connection.check();

document.onkeydown = (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  answering?.abort();
  $("alternatives").hidden = true;
};
document.oninput = ({ target }) => {
  form.render();
  problems.edited(target.id);
  if (target.id === "document") documentChanged();
  if (target.id === "model") form.setDefaultSkim(connection.skim);
  if (target.matches("#document, #skim, #prompt, #model, #mode input")) prefillSoon();
};
// A double click counts once. Its second click may even land on another button, as the page changes.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button:not(#next-passage)")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
// A phone may discard a hidden tab without any further event.
document.onvisibilitychange = window.onpagehide = () => save({ model: connection.model, turns: conversation.turns });

for (const turn of saved.turns) conversation.add(Turn.restore(turn, send));
$("options").open = !narrow.matches;
setAnswering(undefined); // Firefox keeps a button disabled over a reload
form.render();
connection.check();
