// Makes the types and the routes from the OpenAPI document, and puts the `space` program in the package.

import { cpSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import openapi, { astToString } from "openapi-typescript";

const document = JSON.parse(readFileSync("../../space-server/openapi.json", "utf8"));
const routes = {};
for (const [path, operations] of Object.entries(document.paths)) {
  for (const [method, operation] of Object.entries(operations)) {
    const hasBody = "application/json" in (operation.requestBody?.content ?? {});
    routes[operation.operationId] = { method: method.toUpperCase(), path, hasBody };
    const lines = operation.responses[200].content["application/x-ndjson"];
    if (lines) lines.schema = lines["x-item-schema"]?.properties.result;
  }
}

for (const directory of ["dist", "src/generated"]) {
  rmSync(directory, { recursive: true, force: true });
  mkdirSync(directory);
}
writeFileSync("src/generated/schema.ts", astToString(await openapi(document, { defaultNonNullable: false })));
writeFileSync("src/generated/routes.ts", `export const routes = ${JSON.stringify(routes, null, 2)};\n`);
// Without the program, the package is a client.
const files = process.env.SPACE_PACKAGE_FILES;
if (files) cpSync(files, `dist/${process.platform}-${process.arch}`, { recursive: true });
