// The SDKs take the path of one executable, and add their own arguments.
import { writeFileSync } from "node:fs";
import { join } from "node:path";

/** @param {string} word */
const quote = (word) => `'${word.replaceAll("'", "'\\''")}'`;

/**
 * Writes a script that runs `command` in `directory`. Its stderr goes to a file there, since the SDKs quote
 * stderr in their errors, which would let a test find pipeward's reason without a failure message.
 * @param {string} directory
 * @param {string[]} command
 */
export function executable(directory, command) {
  const path = join(directory, "executor");
  const script = `#!/bin/sh\ncd ${quote(directory)} && exec ${command.map(quote).join(" ")} "$@" 2>stderr\n`;
  writeFileSync(path, script, { mode: 0o755 });
  return path;
}
