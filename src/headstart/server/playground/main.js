// From the form to requests.

import { call, events, pieceOf } from "./api.js";
import { Turn } from "./turn.js";

const PAUSE_MS = 250; // in the typing, before what is there so far is read ahead
const EXAMPLES = {
  json: '{"type": "object", "properties": {"year": {"type": "integer"}}, "required": ["year"]}',
  regex: "\\d{4}",
  choice: "yes\nno",
};

const $ = (id) => document.getElementById(id);
const isChat = () => $("mode").querySelector(":checked").value === "chat";
const key = () => $("key").value.trim();

let history = []; // the chat's messages, without the document
let answering, readingAhead; // what aborts each
let pause;

function report(error) {
  $("problem").textContent = error.message;
  if (error.status !== 401) return;
  $("key-field").hidden = false;
  $("problem").textContent = key() ? "The server refuses that API key." : "This server needs an API key.";
  $("key").focus();
}

// The document comes first, so that it stays cached whatever is asked about it.
function promptFor(text) {
  const opening = $("document").value ? `${$("document").value}\n\n` : "";
  const model = $("model").value || undefined;
  if (!isChat()) return { model, prompt: opening + text };
  const [first, ...rest] = [...history, { role: "user", content: text }];
  return { model, messages: [{ ...first, content: opening + first.content }, ...rest] };
}

function constraint() {
  const [kind, text] = [$("constraint-kind").value, $("constraint").value];
  if (!kind) return {};
  if (kind === "choice") return { structured_outputs: { choice: text.split("\n").filter(Boolean) } };
  try {
    return { structured_outputs: { [kind]: kind === "json" ? JSON.parse(text) : text } };
  } catch (error) {
    throw new Error(`The schema is not valid JSON: ${error.message}`);
  }
}

function requestFor(text) {
  const numbers = { max_tokens: $("max-tokens"), temperature: $("temperature") };
  const given = Object.entries(numbers).filter(([, field]) => field.value !== "");
  const options = Object.fromEntries(given.map(([name, field]) => [name, field.valueAsNumber]));
  const body = JSON.parse(JSON.stringify({ ...promptFor(text), ...options, ...constraint() }));
  return { path: isChat() ? "v1/chat/completions" : "v1/completions", body, hasKey: Boolean(key()) };
}

function stopReadingAhead() {
  clearTimeout(pause);
  readingAhead?.abort();
}

function readAheadSoon() {
  clearTimeout(pause);
  if (!$("document").value) $("reading").textContent = "";
  else if (!answering) pause = setTimeout(readAhead, PAUSE_MS);
}

async function readAhead() {
  stopReadingAhead(); // the next request takes over whatever that one has read
  const { signal } = (readingAhead = new AbortController());
  $("reading").textContent = "Reading ahead…";
  try {
    const response = await call("v1/prefill", { key: key(), body: promptFor($("prompt").value), signal });
    const { usage } = await response.json();
    $("reading").textContent = `Read ahead: ${usage.prompt_tokens.toLocaleString("en")} tokens are ready.`;
  } catch (error) {
    if (!signal.aborted) $("reading").textContent = error.message;
    else if (readingAhead.signal === signal) $("reading").textContent = "";
  }
}

function setAnswering(controller) {
  answering = controller;
  [$("send").hidden, $("stop").hidden] = [Boolean(controller), !controller];
}

async function stream(response, turn) {
  const turns = $("turns");
  let ending;
  for await (const event of events(response)) {
    const follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
    if (event.prompt_progress) turn.showProgress(event.prompt_progress);
    if (event.choices.length) turn.add(pieceOf(event.choices[0]));
    if (event.timings) turn.showTimings(event.timings, event.usage);
    if (follows) turns.scrollTop = turns.scrollHeight;
    ending = event.choices[0]?.finish_reason ?? ending;
  }
  return ending === "length" ? "reached the limit" : "";
}

async function send() {
  const [text, chat] = [$("prompt").value, isChat() && history];
  if (answering || !(text || $("document").value)) return;
  stopReadingAhead();
  setAnswering(new AbortController());
  $("problem").textContent = "";
  $("prompt").focus();
  let turn;
  try {
    const request = requestFor(text);
    const shown = chat ? { logprobs: true, top_logprobs: 5 } : { logprobs: 5 };
    const streamed = { stream: true, stream_options: { include_usage: true } };
    const body = { ...request.body, ...shown, ...streamed, return_timings: true, return_progress: true };
    const begun = new Turn(text, request);
    const response = await call(request.path, { key: key(), body, signal: answering.signal });
    // Only now, so that a refusal costs nothing that was typed.
    if (chat) $("prompt").value = "";
    $("turns").append((turn = begun).root);
    turn.root.scrollIntoView({ block: "nearest" });
    turn.end(await stream(response, turn));
  } catch (error) {
    if (error.name !== "AbortError") report(error);
    turn?.end(error.name === "AbortError" ? "stopped" : "failed");
  }
  if (chat && turn?.text) chat.push({ role: "user", content: text }, { role: "assistant", content: turn.text });
  setAnswering(undefined);
  readAheadSoon();
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models", { key: key() })).json();
    $("model").replaceChildren(...data.map(({ id }) => new Option(id)));
    $("problem").textContent = "";
    readAheadSoon();
  } catch (error) {
    report(error);
  }
}

function clear() {
  answering?.abort();
  history = [];
  $("turns").replaceChildren();
  $("problem").textContent = "";
  readAheadSoon();
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("stop").onclick = () => {
  answering?.abort();
  $("prompt").focus();
};
document.onkeydown = (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  if ($("alternatives").hidden) answering?.abort();
  $("alternatives").hidden = true;
};
$("constraint-kind").onchange = ({ target }) => {
  $("constraint").hidden = !target.value;
  $("constraint").placeholder = EXAMPLES[target.value] ?? "";
};
$("document").oninput = $("prompt").oninput = $("model").onchange = $("mode").onchange = readAheadSoon;
$("clear").onclick = clear;
$("key").onchange = listModels;
$("options").open = matchMedia("(min-width: 48rem)").matches;
listModels();
