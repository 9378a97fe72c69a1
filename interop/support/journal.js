// Reads what --journal wrote.
import { existsSync, readFileSync } from "node:fs";

/**
 * The finished lines of a file that may be growing, or not be there yet.
 * @param {string} path
 */
export const lines = (path) => (existsSync(path) ? readFileSync(path, "utf8").split("\n").slice(0, -1) : []);

/** @param {string} journal */
export const events = (journal) =>
  lines(journal)
    .map((line) => JSON.parse(line))
    .filter((record) => "event" in record);
