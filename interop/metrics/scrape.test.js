// Prometheus's own tools accept the metrics page, and read from it what happened.
import assert from "node:assert/strict";
import { test } from "node:test";
import { V1 } from "../mcp/clients.js";
import { command, withSession } from "../mcp/session.js";
import { PATIENCE_MS, until, wrap } from "../support/harness.js";
import { promtool, startPrometheus } from "./prometheus.js";

const OPTIONS = [
  "--name",
  "demo",
  "--metrics",
  "127.0.0.1:0",
  "--log-level",
  "info",
  "--max-to-child",
  "64KiB",
];

/** Leaves one request open, after five that were answered and one that pipeward refused. */
async function makeCalls(session) {
  const echo = (message) => session.call({ name: "echo", arguments: { message } });
  await session.client.listTools();
  for (const message of ["one", "two", "three"]) await echo(message);
  await assert.rejects(echo("x".repeat(100_000)), { code: -31000 });

  let notified = 0;
  // Closing the session rejects it.
  session.call({ name: "hang" }, { onprogress: () => (notified += 1) }).catch(() => {});
  await until("the open call has reported progress", () => notified === 3);
}

const EXPECTED = [
  // initialize, tools/list, three echoes and hang.
  ["messages_total", 'direction="to_child",kind="request"', 6],
  ["messages_total", 'direction="to_child",kind="notification"', 1],
  ["messages_total", 'direction="to_gateway",kind="response"', 5],
  ["messages_total", 'direction="to_gateway",kind="error"', 1],
  ["messages_total", 'direction="to_gateway",kind="notification"', 3],
  ["request_duration_seconds_count", 'method="initialize"', 1],
  ["request_duration_seconds_bucket", 'method="tools/list",le="+Inf"', 1],
  ["failures_total", 'reason="too_large"', 1],
  ["failures_total", 'reason="child_exited"', 0],
  ["requests_in_flight", "", 1],
  ["children", 'state="working"', 1],
  ["children", 'state="idle"', 0],
];

test("metrics after real calls", { timeout: PATIENCE_MS }, (t) =>
  withSession(V1, wrap(command("fixture"), OPTIONS), async (session) => {
    const [url, target] = await until("the address is logged", () =>
      session.stderr().match(/http:\/\/(127\.0\.0\.1:\d+)\/metrics/),
    );
    await makeCalls(session);

    await t.test("pass promtool", async () => {
      const input = await (await fetch(url)).text();
      // promtool accepts an empty page.
      assert.match(input, /^pipeward_request_duration_seconds_bucket/m);
      promtool(["check", "metrics"], input);
    });

    const job = { job_name: "pipeward", scrape_interval: "1s", static_configs: [{ targets: [target] }] };
    const config = JSON.stringify({ scrape_configs: [job] });
    const { values: query } = await startPrometheus(t, { "prometheus.yml": config });
    await until("a scrape has succeeded", async () => (await query("up")).includes(1));
    for (const [name, labels, value] of EXPECTED) {
      await t.test(`${name}{${labels}} is ${value}`, async () => {
        assert.deepEqual(await query(`pipeward_${name}{transport="demo",${labels}}`), [value]);
      });
    }
  }),
);
