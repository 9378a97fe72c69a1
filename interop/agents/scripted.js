// An executor that begins a turn, and ends it as the prompt says: finish, large, exit, kill or stall.
//
//   node scripted.js claude|exec|app-server|acp [IGNORED...]
import { readFileSync, writeSync } from "node:fs";
import { createInterface } from "node:readline";

const { answer } = JSON.parse(readFileSync(new URL("scripted.json", import.meta.url), "utf8"));

/** @param {object} message */
const send = (message) => writeSync(1, `${JSON.stringify(message)}\n`);

/**
 * Sends a message with each answer in it grown to 1.8 MB. A pipe may not take that in one write.
 * @param {object} message
 */
function sendLarge(message) {
  const grown = JSON.stringify(message).replaceAll(answer, answer.repeat(200_000));
  process.stdout.write(`${grown.replaceAll(btoa(answer), btoa(answer).repeat(200_000))}\n`);
}

/**
 * What only a large turn says.
 * @type {(prompt: string, ...messages: object[]) => object[]}
 */
const ifLarge = (prompt, ...messages) => (prompt === "large" ? messages : []);

/**
 * @param {string} prompt
 * @param {object[]} rest What a healthy turn goes on to say.
 */
function end(prompt, ...rest) {
  if (prompt === "finish") rest.forEach(send);
  else if (prompt === "large") rest.forEach(sendLarge);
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
  const prompt = message.content[0].text ?? message.content;
  const use = { type: "tool_use", id: "tool", name: "Write", input: { content: answer } };
  const image = { type: "image", source: { type: "base64", media_type: "image/png", data: btoa(answer) } };
  const outcome = { type: "tool_result", tool_use_id: "tool", content: [image] };
  end(
    prompt,
    ...ifLarge(
      prompt,
      { type: "assistant", message: { role: "assistant", content: [use], model: "model" }, ...about },
      { type: "user", message: { role: "user", content: [outcome] }, ...about },
    ),
    { type: "result", subtype: "success", is_error: false, result: answer, ...counts, ...about },
    { ...change("idle"), ...about },
  );
}

/** @param {string} prompt */
function exec(prompt) {
  send({ type: "thread.started", thread_id: "thread" });
  send({ type: "turn.started" });
  const command = { id: "command", type: "command_execution", command: "cat", aggregated_output: answer };
  end(
    prompt,
    ...ifLarge(prompt, { type: "item.completed", item: { ...command, status: "completed" } }),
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
    { method: "turn/completed", params: { threadId, turn: { ...turn, items: [item], status: "completed" } } },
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
  const data = btoa(answer);
  const content = [{ type: "content", content: { type: "image", data, mimeType: "image/png" } }];
  const tool = ifLarge(prompt, update("tool_call_update", { toolCallId: "tool", content }));
  if (acpVersion === 1) return end(prompt, ...tool, chunk, reply({ stopReason: "end_turn" }));
  send(reply({ messageId: "prompt" }));
  send(update("state_update", { state: "running" }));
  const terminal = ifLarge(
    prompt,
    update("terminal_update", { terminalId: "terminal", output: { data } }),
    update("terminal_output_chunk", { terminalId: "terminal", data }),
  );
  end(prompt, ...tool, ...terminal, chunk, update("state_update", { state: "idle", stopReason: "end_turn" }));
}

const dialect = process.argv[2];
if (dialect === "exec") {
  exec(readFileSync(0, "utf8"));
} else {
  const handle = { claude, "app-server": appServer, acp }[dialect];
  if (!handle) throw new Error(`no dialect named ${dialect}`);
  for await (const line of createInterface({ input: process.stdin })) handle(JSON.parse(line));
}
