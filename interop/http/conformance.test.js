// The official conformance suite: its scored server scenarios through `serve`, and its scored client
// scenarios that need no OAuth through `connect`.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { parse } from "yaml";
import { PATIENCE_MS, scenario } from "../support/harness.js";
import { conformance, requirements } from "./conformance.js";
import { script, serve } from "./ends.js";

const [LEGACY, MODERN] = ["2025-11-25", "2026-07-28"];

// The suite hands this to a shell.
const CLIENT = script("conformance-client.js")
  .map((word) => `'${word.replaceAll("'", "'\\''")}'`)
  .join(" ");

function serverScenarios(revision, count) {
  test(`serve conforms to ${revision}`, { timeout: 3 * PATIENCE_MS }, async (t) => {
    const names = parse(requirements(revision)).server;
    assert.equal(names.length, count);
    const url = await serve(t, script("conformance-server.js"));
    const { status, faults } = await conformance(t, ["server", "--url", url, "--requirements", revision]);
    for (const name of names) await t.test(name, () => assert.deepEqual(faults(name), {}));
    assert.equal(status, 0);
  });
}

function clientScenarios(revision, count) {
  const names = parse(requirements(revision)).client.filter((name) => !name.startsWith("auth/"));
  assert.equal(names.length, count);
  for (const name of names) {
    scenario(`connect conforms to ${revision}: ${name}`, async (t) => {
      const args = ["client", "--command", CLIENT, "--scenario", name, "--spec-version", revision];
      const { status, output, faults } = await conformance(t, args);
      assert.deepEqual(faults(name), {});
      assert.equal(status, 0, output);
    });
  }
}

// Alone, because some of its checks give an answer only half a second.
serverScenarios(MODERN, 37);

describe("conformance", { concurrency: 2 }, () => {
  serverScenarios(LEGACY, 30);
  clientScenarios(LEGACY, 4);
  clientScenarios(MODERN, 7);
});
