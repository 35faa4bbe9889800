// The API's reference, drawn from its OpenAPI document.

import { h } from "../core/dom.js";
import { loadUrl } from "../core/loading.js";
import { card, command, heading, loaded, withCode } from "../widgets/display.js";
import { table } from "../widgets/table.js";

/**
 * The parts of OpenAPI that are shown.
 * @typedef {{$ref?: string, type?: string | string[], enum?: unknown[], anyOf?: Schema[], items?: Schema, default?: unknown,
 *   description?: string, properties?: Record<string, Schema>, required?: string[]}} Schema
 * @typedef {{content?: Record<string, {schema?: Schema}>}} Content
 * @typedef {{name: string, required?: boolean, schema: Schema}} Field
 * @typedef {{tags: string[], description: string, parameters?: Field[], requestBody?: Content, responses: Record<string, Content>}} Endpoint
 * @typedef {{info: {description: string, version: string}, paths: Record<string, Record<string, Endpoint>>,
 *   components: {schemas: Record<string, Schema>}}} OpenApi
 */

const DOCUMENT = "api/v1/openapi.json";

/** @param {Schema} schema */
function nameOf({ $ref }) {
  return $ref?.split("/").at(-1) ?? "";
}

/** @param {Schema} schema @returns {string} */
function typeOf(schema) {
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" | ");
  if (schema.enum) return schema.enum.map((each) => JSON.stringify(each)).join(" | ");
  if (schema.items) return `list of ${typeOf(schema.items)}`;
  return nameOf(schema).replace(/_(\w+)_$/, " of $1") || [schema.type ?? "any"].flat().join(" | ");
}

/** Add the names of the types that a schema leads to. @param {Schema} schema @param {OpenApi} document @param {Set<string>} found */
function typesIn(schema, document, found = new Set()) {
  const name = nameOf(schema);
  const target = name && !found.has(name) && found.add(name) ? [document.components.schemas[name]] : [];
  for (const each of [...target, ...(schema.anyOf ?? []), schema.items, ...Object.values(schema.properties ?? {})]) {
    if (each) typesIn(each, document, found);
  }
  return found;
}

/** @param {string} title @param {Field[]} fields */
function fieldsTable(title, fields) {
  /** @type {import("../widgets/table.js").Column<Field>[]} */
  const columns = [
    {
      title,
      kind: "label",
      cell: ({ name, required }) => [h("code", {}, name), !required && h("span.muted", {}, " optional")],
    },
    { title: "Type", kind: "wrap", cell: ({ schema }) => h("code", {}, typeOf(schema)) },
    {
      title: "Notes",
      kind: "wrap muted",
      cell: ({ schema }) => [
        withCode(schema.description),
        schema.default !== undefined && schema.default !== "" && ` Default: ${JSON.stringify(schema.default)}.`,
      ],
    },
  ];
  return table(title, columns, fields);
}

/** @param {string} title @param {Content | undefined} content @param {OpenApi} document */
function contentOf(title, content, document) {
  return Object.entries(content?.content ?? {}).map(([mediaType, { schema }]) => [
    h("p.padded", {}, h("b", {}, `${title}: `), h("code", {}, schema ? typeOf(schema) : mediaType)),
    [...typesIn(schema ?? {}, document)].map((type) => {
      const { properties = {}, required = [] } = document.components.schemas[type];
      const fields = Object.entries(properties).map(([name, each]) => ({
        name,
        schema: each,
        required: required.includes(name),
      }));
      return fieldsTable(typeOf({ $ref: type }), fields);
    }),
  ]);
}

/** @param {OpenApi} document */
function view(document) {
  const endpoints = Object.entries(document.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, endpoint]) => ({ path, method, ...endpoint })),
  );
  const example = `curl -H "Authorization: Bearer $TOKEN" ${new URL("api/v1/experiments", location.href)}`;
  const groups = [...Map.groupBy(endpoints, ({ tags }) => tags[0])].map(([tag, own]) => {
    const items = own.map(({ path, method, description, parameters, requestBody, responses }) =>
      h(
        "details",
        {},
        h(
          "summary",
          {},
          h("span.method", { class: method }, method.toUpperCase()),
          h("code", {}, path),
          h("small.muted", {}, withCode(description)),
        ),
        parameters && fieldsTable("Parameter", parameters),
        contentOf("Body", requestBody, document),
        contentOf("Answer", responses[200], document),
      ),
    );
    return card(tag, null, items);
  });
  return [h("p.description", {}, withCode(document.info.description)), command(example), groups];
}

/** @returns {Page} */
export function apiScreen() {
  const document = /** @type {Remote<OpenApi>} */ (loadUrl(DOCUMENT, { renewed: "never" }));
  return {
    title: "API",
    view: [heading(null, "API", null, h("a.button", { href: DOCUMENT }, "openapi.json")), loaded(document, view)],
  };
}
