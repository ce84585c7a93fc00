// The server's API. Paths are relative, so that the page also works behind a proxy's prefix.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function call(path, { key, body, signal }) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new Refusal(reply.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part; !(part = await reader.read()).done; ) {
    const messages = (unfinished + part.value).split("\n\n");
    unfinished = messages.pop();
    for (const data of messages.map((message) => message.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(event.error.message);
      yield event;
    }
  }
  throw new Refusal("The connection ended before the answer did.");
}

// A chunk of either endpoint, as its text and its token, if it has one.
export function pieceOf({ text, delta, logprobs }) {
  if (delta) {
    const entry = logprobs?.content[0];
    const top = entry?.top_logprobs.map(({ token, logprob }) => [token, logprob]);
    return { text: delta.content ?? "", token: entry && { name: entry.token, logprob: entry.logprob, top } };
  }
  if (!logprobs?.tokens.length) return { text };
  const top = Object.entries(logprobs.top_logprobs[0]);
  return { text, token: { name: logprobs.tokens[0], logprob: logprobs.token_logprobs[0], top } };
}
