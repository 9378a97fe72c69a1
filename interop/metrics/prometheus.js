// A real Prometheus on loopback.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { scratch, until } from "../support/harness.js";

/** Prometheus 2.42 does not say which port it got when given 0. */
async function freePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
  await once(server.close(), "close");
  return port;
}

/**
 * Scrapes `target` until the test ends.
 * @param {import("node:test").TestContext} t
 * @param {string} target HOST:PORT
 * @returns {Promise<(query: string) => Promise<number[]>>} Gives the values of an instant query.
 */
export async function startPrometheus(t, target) {
  const cwd = scratch();
  const job = { job_name: "pipeward", scrape_interval: "1s", static_configs: [{ targets: [target] }] };
  writeFileSync(join(cwd, "prometheus.yml"), JSON.stringify({ scrape_configs: [job] }));

  const address = `127.0.0.1:${await freePort()}`;
  const args = [
    "--config.file=prometheus.yml",
    "--storage.tsdb.path=data",
    `--web.listen-address=${address}`,
  ];
  const child = spawn("prometheus", args, { cwd, stdio: ["ignore", "ignore", "pipe"] });
  const closed = once(child, "close");
  t.after(async () => {
    child.kill("SIGKILL");
    await closed;
  });

  let log = "";
  child.stderr.on("data", (chunk) => (log += chunk));
  await until("Prometheus is ready", () => {
    if (child.exitCode !== null) throw new Error(`Prometheus exited:\n${log}`);
    return log.includes("Server is ready to receive web requests");
  });

  return async (query) => {
    const response = await fetch(`http://${address}/api/v1/query?${new URLSearchParams({ query })}`);
    if (!response.ok) throw new Error(`${query}: ${await response.text()}`);
    const { data } = /** @type {{ data: { result: { value: [number, string] }[] } }} */ (
      await response.json()
    );
    return data.result.map(({ value }) => Number(value[1]));
  };
}
