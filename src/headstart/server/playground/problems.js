// What went wrong, in the page's own terms. A problem is shown until its cause is changed.

import { Refusal } from "./api.js";
import { $, count, element } from "./dom.js";

// `field` is the id of the field at fault, and `quote` the user's own text. `action` is a button's
// label and handler.
export class Problem extends Error {
  constructor(message, { field, quote, action } = {}) {
    super(message);
    Object.assign(this, { field, quote, action });
  }
}

// One for each source. No request can succeed while the connection has a problem, so that goes first.
const current = { connection: undefined, request: undefined };

export const shown = () => current.connection ?? current.request;

export function show(source, problem) {
  const before = shown();
  current[source] = problem;
  const { message, field, quote, action } = shown() ?? {};
  if (message === before?.message && quote === before?.quote) return; // or a screen reader repeats it
  if (before?.field) $(before.field).ariaInvalid = null;
  $("problem").replaceChildren(...(message ? [message] : []));
  if (quote) $("problem").append(element("code", quote));
  if (action) $("problem").append(Object.assign(element("button", action.label), { type: "button", onclick: action.run }));
  if (field) reveal($(field));
}

function reveal(field) {
  field.ariaInvalid = "true";
  if (field.id === "key") $("key-field").hidden = false;
  field.closest("details")?.setAttribute("open", "");
  field.scrollIntoView({ block: "nearest" });
  const { activeElement } = document;
  const isTyping = activeElement.matches("textarea, input") && activeElement.value;
  if (!isTyping) field.focus();
}

// A problem that names no field may be mended by any change.
export function edited(id) {
  const field = id === "constraint-kind" ? "constraint" : id;
  if (current.connection?.field === field) show("connection", undefined);
  if ((current.request?.field ?? field) === field) show("request", undefined);
}

// The server words its errors for programs: it speaks of headers, prompts and parameters.
// `context` is the model's, and `clear` is given if the request held earlier turns.
export function explain(error, { context, clear } = {}) {
  if (error instanceof Problem) return error;
  if (!(error instanceof Refusal)) return new Problem(error.message);
  if (error.status === 401) {
    const message = $("key").value.trim() ? "The server refuses that API key." : "This server needs an API key.";
    return new Problem(message, { field: "key" });
  }
  if (error.code === "context_length_exceeded") return tooLong(error, context, clear);
  if (error.status === 413) return new Problem("The text is larger than the server accepts. Shorten it.");
  if (error.code === "model_not_found") return new Problem("The server no longer has that model.");
  if (error.param === "structured_outputs.regex") return badRegex(error);
  return new Problem(error.message, { field: error.param?.startsWith("structured_outputs") ? "constraint" : undefined });
}

function tooLong({ message }, context, clear) {
  const [, over = "", tokens] = message.match(/has (over )?(\d+) tokens/) ?? [];
  const sizes = tokens && context ? `: it has ${over}${count(Number(tokens))} tokens, and the model takes ${count(context)} with the answer` : "";
  const [skimming = ""] = message.match(/ (It was not skimmed|That is after skimming).*/s) ?? [];
  if (clear) {
    const action = { label: "Clear the conversation", run: clear };
    return new Problem(`The conversation is full${sizes}.${skimming}`, { action });
  }
  const [subject, remedy] = $("document").value ? ["The document, with your message,", "one of them"] : ["Your message", "it"];
  const offer = !skimming && $("document").value ? " Or set Skim, to read only what your question needs." : "";
  return new Problem(`${subject} is too long${sizes}. Shorten ${remedy}.${skimming}${offer}`);
}

// The regex parser quotes the pattern as the server rewrote it, so only its reason is kept.
function badRegex({ message }) {
  const reason =
    message.match(/^error: (.+)$/m)?.[1] ??
    (/lookarounds not supported/.test(message) ? "\\b is not supported, nor are ^ and $ in the middle" : "it matches nothing, or is too complex");
  return new Problem(`This regex cannot be used: ${reason}.`, { field: "constraint", quote: $("constraint").value });
}
