// From the fields to a request. A value that cannot be sent throws a Problem.

import { $, count } from "./dom.js";
import { Problem } from "./problems.js";

const CONSTRAINTS = {
  json: {
    name: "JSON Schema",
    missing: "Type a JSON Schema",
    example: '{"type": "object", "properties": {"year": {"type": "integer"}}, "required": ["year"]}',
    read: schema,
  },
  regex: { name: "regex", missing: "Type a regex", example: "\\d{4}", read: (text) => text.replace(/\n+$/, "") },
  choice: {
    name: "choices",
    missing: "Type at least one choice",
    example: "yes\nno",
    read: (text) => text.split("\n").filter((line) => line.trim()),
  },
};

export const isChat = () => $("chat").checked;

let defaultSkim = 0;

export function setDefaultSkim(tokens) {
  defaultSkim = tokens;
  $("skim").placeholder = tokens ? `${count(tokens)}, or 0 for all` : "All";
  render();
}

export const skimTokens = () => ($("skim").value === "" ? defaultSkim : $("skim").valueAsNumber);

export function key() {
  const text = $("key").value.trim();
  const [stray] = text.match(/[^!-~]/u) ?? [];
  if (!stray) return text;
  const name = /\s/.test(stray) ? "a space" : `“${stray}” (U+${stray.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")})`;
  throw new Problem(`The API key contains ${name}, which no key does. Copy it again.`, { field: "key" });
}

// The document comes first, so that it stays cached whatever is asked about it.
// To be skimmed it goes apart, so that the server need not guess where the question begins.
export function promptFor(text, history) {
  const whole = $("document").value;
  const documents = whole && skimTokens() > 0 ? [whole] : undefined;
  const opening = whole && !documents ? `${whole}\n\n` : "";
  const model = $("model").value || undefined;
  if (!isChat()) return { model, documents, prompt: opening + text };
  const [first, ...rest] = [...history, { role: "user", content: text }];
  return { model, documents, messages: [{ ...first, content: opening + first.content }, ...rest] };
}

export function requestFor(text, history) {
  const max_tokens = number("max-tokens", "Most tokens must be a whole number from 0 to 999,999,999.", { whole: true });
  const temperature = number("temperature", "Temperature must be a number, 0 or more.");
  const skim = number("skim", "Skim must be a whole number of tokens, or 0 to read everything.", { whole: true });
  // With a seed, the copied request gives the same answer. The server's default may sample too.
  const seed = temperature === 0 ? undefined : Math.floor(Math.random() * 2 ** 31);
  const fields = { ...promptFor(text, history), skim, max_tokens, temperature, seed, structured_outputs: constraint() };
  const body = Object.fromEntries(Object.entries(fields).filter(([, value]) => value !== undefined));
  return { path: isChat() ? "v1/chat/completions" : "v1/completions", body, hasKey: Boolean(key()) };
}

// An empty field leaves the choice to the server. One that holds no number also looks empty to a script.
function number(field, rule, { whole } = {}) {
  const { value, valueAsNumber, validity } = $(field);
  if (validity.badInput || validity.rangeUnderflow || validity.rangeOverflow || (whole && validity.stepMismatch)) {
    throw new Problem(rule, { field });
  }
  return value === "" ? undefined : valueAsNumber;
}

function constraint() {
  const [kind, text] = [$("constraint-kind").value, $("constraint").value];
  if (!kind) return undefined;
  const { missing, read } = CONSTRAINTS[kind];
  if (!text.trim()) throw new Problem(`${missing}, or set Constraint to None.`, { field: "constraint" });
  return { [kind]: read(text) };
}

// It is sent as typed. As an object, it would have its numeric keys moved first and its big integers rounded.
function schema(text) {
  let parsed;
  try {
    parsed = JSON.parse(text);
  } catch (error) {
    const [, line, column] = error.message.match(/line (\d+) column (\d+)/) ?? [];
    const [place, quote] = line ? [` at line ${line}, column ${column}`, text.split("\n")[line - 1]] : ["", text];
    throw new Problem(`The schema is not valid JSON${place}.`, { field: "constraint", quote });
  }
  if (typeof parsed === "object" && parsed !== null && !Array.isArray(parsed)) return text;
  throw new Problem('The schema must be a JSON object, such as {"type": "integer"}.', { field: "constraint" });
}

// Shows all that applies to the next request, in a closed section's heading too.
export function render() {
  const chosen = CONSTRAINTS[$("constraint-kind").value];
  Object.assign($("constraint"), { hidden: !chosen, placeholder: chosen?.example ?? "" });
  const [length, tokens, temperature] = [$("document").value.length, $("max-tokens").value, $("temperature").value];
  const options = [chosen?.name, tokens && `${tokens} tokens`, temperature && `temperature ${temperature}`];
  $("options-summary").textContent = options.filter(Boolean).join(" · ");
  const reading = [length && `${count(length)} characters`, skimTokens() > 0 && `skim ${count(skimTokens())}`];
  $("document-summary").textContent = reading.filter(Boolean).join(" · ");
}
