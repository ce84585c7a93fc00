// A request as code to paste. The key itself stays out of the clipboard.

const VARIABLE = "HEADSTART_API_KEY";
const NOT_OPENAIS = ["structured_outputs", "skim", "documents"];
const LONGEST_ARGUMENT = 30_000; // characters. Linux refuses an argument of 128 KiB.

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function literal(value, indent = "") {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  const isList = Array.isArray(value);
  const inner = `${indent}    `;
  const lines = Object.entries(value).map(
    ([name, each]) => `${inner}${isList ? "" : `${JSON.stringify(name)}: `}${literal(each, inner)},\n`,
  );
  return `${isList ? "[" : "{"}\n${lines.join("")}${indent}${isList ? "]" : "}"}`;
}

export function curl({ path, body, hasKey }) {
  const data = JSON.stringify(body);
  return [
    `curl ${quoted(new URL(path, location).href)}`,
    ...(hasKey ? [`-H "Authorization: Bearer $${VARIABLE}"`] : []),
    "-H 'Content-Type: application/json'",
    data.length > LONGEST_ARGUMENT ? `-d @- <<'EOF'\n${data}\nEOF\n` : `-d ${quoted(data)}`,
  ].join(" \\\n  ");
}

export function python({ body, hasKey }) {
  const [usual, extra_body] = [{}, {}];
  for (const [name, each] of Object.entries(body)) (NOT_OPENAIS.includes(name) ? extra_body : usual)[name] = each;
  const options = { ...usual, ...(Object.keys(extra_body).length && { extra_body }) };
  const lines = Object.entries(options).map(([name, each]) => `    ${name}=${literal(each, "    ")},\n`);
  const key = hasKey ? `os.environ["${VARIABLE}"]` : '"unused"';
  return `${hasKey ? "import os\n\n" : ""}from openai import OpenAI

client = OpenAI(base_url=${literal(new URL("v1", location).href)}, api_key=${key})
reply = client.${body.messages ? "chat." : ""}completions.create(
${lines.join("")})
print(reply.choices[0].${body.messages ? "message.content" : "text"})
`;
}

export async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that came by plain HTTP from another machine has only the old way.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}
