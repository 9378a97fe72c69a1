// An executor that begins a turn, and ends it as the prompt says: finish, exit, kill or stall.
//
//   node scripted.js claude|exec|app-server|acp [IGNORED...]
import { readFileSync, writeSync } from "node:fs";
import { createInterface } from "node:readline";

const { answer } = JSON.parse(readFileSync(new URL("scripted.json", import.meta.url), "utf8"));

/** @param {object} message */
const send = (message) => writeSync(1, `${JSON.stringify(message)}\n`);

/**
 * @param {string} prompt
 * @param {object[]} rest What a healthy turn goes on to say.
 */
function end(prompt, ...rest) {
  if (prompt === "finish") rest.forEach(send);
  else if (prompt === "exit") process.exit(0);
  else if (prompt === "kill") process.kill(process.pid, "SIGKILL");
  else if (prompt === "stall") setInterval(() => {}, 60_000);
  else throw new Error(`no script for ${prompt}`);
}

/** @param {any} message */
function claude({ type, request_id, message }) {
  const about = { session_id: "session", claude_code_version: "2.1.358" };
  if (type === "control_request") {
    send({ type: "control_response", response: { subtype: "success", request_id, response: about } });
    return;
  }
  /** @param {string} state */
  const change = (state) => ({
    type: "system",
    subtype: "session_state_changed",
    state,
    sdk_host_only: true,
  });
  send({ ...change("running"), ...about });
  send({ type: "system", subtype: "init", ...about });
  const counts = { duration_ms: 1, duration_api_ms: 1, num_turns: 1 };
  end(
    message.content[0].text ?? message.content,
    { type: "result", subtype: "success", is_error: false, result: answer, ...counts, ...about },
    { ...change("idle"), ...about },
  );
}

/** @param {string} prompt */
function exec(prompt) {
  send({ type: "thread.started", thread_id: "thread" });
  send({ type: "turn.started" });
  end(
    prompt,
    { type: "item.completed", item: { id: "item", type: "agent_message", text: answer } },
    { type: "turn.completed", usage: { input_tokens: 1, cached_input_tokens: 0, output_tokens: 1 } },
  );
}

/** The least that the Python SDK's schema accepts. */
const THREAD_STARTED = {
  approvalPolicy: "never",
  approvalsReviewer: "user",
  cwd: "/",
  model: "model",
  modelProvider: "provider",
  sandbox: { type: "dangerFullAccess" },
  thread: {
    id: "thread",
    sessionId: "thread",
    cliVersion: "0",
    createdAt: 0,
    updatedAt: 0,
    cwd: "/",
    ephemeral: true,
    modelProvider: "provider",
    preview: "",
    source: "appServer",
    status: { type: "idle" },
    turns: [],
  },
};

/** @param {any} message */
function appServer({ id, method, params }) {
  if (method === "initialize") send({ id, result: { userAgent: "scripted/0.177.3" } });
  if (method === "thread/start") send({ id, result: THREAD_STARTED });
  if (method !== "turn/start") return;
  const { threadId } = params;
  const turn = { id: "turn", items: [], status: "inProgress" };
  const item = { id: "item", type: "agentMessage", text: answer };
  send({ id, result: { turn } });
  send({ method: "turn/started", params: { threadId, turn } });
  end(
    params.input[0].text,
    { method: "item/completed", params: { threadId, turnId: turn.id, item, completedAtMs: 0 } },
    { method: "turn/completed", params: { threadId, turn: { ...turn, status: "completed" } } },
  );
}

let acpVersion = 0;

/** @param {any} message */
function acp({ jsonrpc, id, method, params }) {
  const sessionId = "session";
  /** @param {object} result */
  const reply = (result) => ({ jsonrpc, id, result });
  /** @type {(sessionUpdate: string, members: object) => object} */
  const update = (sessionUpdate, members) => ({
    jsonrpc,
    method: "session/update",
    params: { sessionId, update: { sessionUpdate, ...members } },
  });
  if (method === "initialize") {
    acpVersion = params.protocolVersion;
    const info = { name: "scripted", version: "0" };
    send(reply({ protocolVersion: acpVersion, info, capabilities: { session: {} } }));
  }
  if (method === "session/new") send(reply({ sessionId }));
  if (method !== "session/prompt") return;
  const prompt = params.prompt[0].text;
  const chunk = update("agent_message_chunk", {
    messageId: "answer",
    content: { type: "text", text: answer },
  });
  if (acpVersion === 1) return end(prompt, chunk, reply({ stopReason: "end_turn" }));
  send(reply({ messageId: "prompt" }));
  send(update("state_update", { state: "running" }));
  end(prompt, chunk, update("state_update", { state: "idle", stopReason: "end_turn" }));
}

const dialect = process.argv[2];
if (dialect === "exec") {
  exec(readFileSync(0, "utf8"));
} else {
  const handle = { claude, "app-server": appServer, acp }[dialect];
  if (!handle) throw new Error(`no dialect named ${dialect}`);
  for await (const line of createInterface({ input: process.stdin })) handle(JSON.parse(line));
}
