// The processes below this one, read from Linux's /proc.
import { readdirSync, readFileSync } from "node:fs";

/** @typedef {{ pid: number, parent: number, started: string, program: string }} Process */

/** @returns {Process[]} */
function living() {
  return readdirSync("/proc").flatMap((pid) => {
    if (!/^\d+$/.test(pid)) return [];
    try {
      const stat = readFileSync(`/proc/${pid}/stat`, "utf8");
      const fields = stat.slice(stat.lastIndexOf(")") + 2).split(" ");
      if (fields[0] === "Z") return [];
      const [program] = readFileSync(`/proc/${pid}/cmdline`, "utf8").split("\0");
      return [{ pid: Number(pid), parent: Number(fields[1]), started: fields[19], program }];
    } catch {
      return []; // It ended after the listing.
    }
  });
}

/** @returns {Process[]} */
export function descendants(root = process.pid, all = living()) {
  return all.filter(({ parent }) => parent === root).flatMap((one) => [one, ...descendants(one.pid, all)]);
}

/**
 * Those of `tree` that still run. The start time tells a reused pid apart.
 * @param {Process[]} tree
 */
export function survivors(tree) {
  return living().filter((now) =>
    tree.some(({ pid, started }) => pid === now.pid && started === now.started),
  );
}

/** @param {Process[]} tree */
export function killAll(tree) {
  for (const { pid } of survivors(tree)) {
    try {
      process.kill(pid, "SIGKILL");
    } catch {
      // It ended with its parent.
    }
  }
}
