// The files of examples/monitoring, and copies of them that run a hundred times as fast.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";

/** @param {string} name */
export const path = (name) => fileURLToPath(new URL(`../../examples/monitoring/${name}`, import.meta.url));
/** @param {string} name */
export const read = (name) => readFileSync(path(name), "utf8");

export const MINUTE_MS = 600;
/** Not to scale: it is also the scrape's timeout, which a loaded machine must be able to meet. */
const INTERVAL = "500ms";

export const ALERTS = [...read("alerts.yml").matchAll(/- alert: (\w+)/g)].map(([, name]) => name);

/**
 * The shipped configuration and rules, with nothing changed but times and the target.
 * @param {string} target HOST:PORT
 */
export function spedUp(target) {
  const config = read("prometheus.yml")
    .replace(/(?<=_interval: )\w+/g, INTERVAL)
    .replace(/(?<=targets: \[")[^"]+/, target);
  assert.ok(config.includes(target));
  const rules = read("alerts.yml")
    .replace(/\b(\d+)m\b/g, (_, minutes) => `${minutes * MINUTE_MS}ms`)
    .replace(/\b(\d+) \* 60\b/g, (_, minutes) => `${(minutes * MINUTE_MS) / 1000}`);
  assert.doesNotMatch(rules, /\b\d+[shdw]\b/, "only times in minutes are scaled");
  return { "prometheus.yml": config, "alerts.yml": rules };
}

/**
 * Fills in Grafana's variables, for a time range that covers a whole test.
 * @param {string} query
 * @param {string} transport
 */
export function interpolate(query, transport) {
  /** @type {Record<string, string>} */
  const values = { transport, instance: ".+", __rate_interval: "5m", __range_s: "300" };
  return query.replace(/\$(\w+)/g, (_, name) => values[name] ?? assert.fail(`unknown variable $${name}`));
}
