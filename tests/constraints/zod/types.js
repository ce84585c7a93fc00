// Zod's common types, for test_schema_libraries.py. `node types.js` prints their JSON Schemas by
// name. `node types.js check` reads [name, answer] pairs and prints those that Zod refuses.
import { readFileSync } from "node:fs";
import { z as z4 } from "zod";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

function common(z) {
  const point = z.object({ x: z.boolean(), y: z.boolean().optional() });
  const tree = z.object({ leaf: z.boolean(), children: z.array(z.lazy(() => tree)).max(1) });
  const tagged = (kind) => z.object({ kind: z.literal(kind), on: z.boolean().optional() });
  return {
    string: z.string().min(1).max(5),
    regex: z.string().regex(/^[a-z]{2}-\d{2}$/),
    affixes: z.string().startsWith("a.").endsWith("/z"),
    email: z.string().email(),
    url: z.string().url(),
    uuid: z.string().uuid(),
    cuid2: z.string().cuid2(),
    ulid: z.string().ulid(),
    nanoid: z.string().nanoid(),
    base64: z.string().base64(),
    date: z.string().date(),
    time: z.string().time(),
    datetime: z.string().datetime(),
    offset: z.string().datetime({ offset: true }),
    duration: z.string().duration(),
    number: z.number().gt(0).lte(10),
    int: z.number().int(),
    positive: z.number().int().positive().multipleOf(5),
    enum: z.enum(["a", "b"]),
    nullable: z.string().max(2).nullable(),
    nullableEnum: z.enum(["a", "b"]).nullable(),
    nullableObject: point.nullable(),
    defaults: z.object({ a: z.boolean().default(true), b: z.boolean().nullish() }),
    partial: z.object({ a: z.boolean(), b: z.null(), c: point }).partial(),
    catchall: point.catchall(z.boolean()),
    reused: z.object({ from: point, to: point.describe("Where to") }),
    array: z.array(point).min(1).max(2),
    tuple: z.tuple([z.boolean(), z.enum(["a"])]),
    union: z.union([z.boolean(), z.number(), point]),
    discriminated: z.discriminatedUnion("kind", [tagged("a"), tagged("b")]),
    intersection: z.intersection(point, z.object({ z: z.boolean() })),
    record: z.record(z.string(), z.number()),
    enumRecord: z.record(z.enum(["a", "b"]), z.boolean()),
    patternRecord: z.record(z.string().regex(/^[a-c]+$/), z.boolean()),
    tree,
    any: z.any(),
  };
}

const only4 = {
  partialRecord: z4.partialRecord(z4.enum(["a", "b"]), z4.boolean()),
  uuidRecord: z4.record(z4.uuid(), z4.boolean()),
  ipv4: z4.ipv4(),
  ipv6: z4.ipv6(),
  cidr: z4.cidrv4(),
  hostname: z4.hostname(),
  phone: z4.e164(),
  lowercase: z4.string().lowercase().max(4),
  template: z4.templateLiteral([z4.enum(["a", "b"]), "-", z4.boolean()]),
  json: z4.json(),
};

const dialects = [
  ["zod4", { ...common(z4), ...only4 }, (type) => z4.toJSONSchema(type)],
  ["zod4-input", common(z4), (type) => z4.toJSONSchema(type, { io: "input", target: "draft-7" })],
  ["zod4-openapi", common(z4), (type) => z4.toJSONSchema(type, { target: "openapi-3.0" })],
  ["zod3", common(z3), (type) => zodToJsonSchema(type)],
  ["zod3-openapi", common(z3), (type) => zodToJsonSchema(type, { target: "openApi3" })],
];

const types = {};
const schemas = {};
for (const [dialect, named, convert] of dialects) {
  for (const [name, type] of Object.entries(named)) {
    types[`${dialect} ${name}`] = type;
    schemas[`${dialect} ${name}`] = convert(type);
  }
}

const isRefused = ([name, answer]) => !types[name].safeParse(JSON.parse(answer)).success;
const checking = process.argv[2] === "check";
console.log(JSON.stringify(checking ? JSON.parse(readFileSync(0)).filter(isRefused) : schemas));
