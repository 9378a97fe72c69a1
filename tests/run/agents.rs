//! Agent executors, and the incidents that gateways have had with them.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const INIT: &str = r#"echo '{"type":"system","subtype":"init","session_id":"s1"}'"#;
const RESULT: &str = r#"echo '{"type":"result","subtype":"success"}'"#;

fn prompt(text: &str) -> Value {
    json!({"type": "user", "message": {"role": "user", "content": text}})
}

/// Reads up to the `result`, checks that it is a failure for this reason, and returns its text and data.
#[track_caller]
fn failed_result(run: &mut Run, reason: &str) -> (String, Value) {
    let mut result =
        std::iter::repeat_with(|| run.receive()).find(|message| message["type"] == "result").unwrap();
    assert_eq!(
        json!([result["subtype"], result["is_error"], result["pipeward"]["reason"]]),
        json!(["error_during_execution", true, reason])
    );
    (result["errors"][0].as_str().unwrap().into(), result["pipeward"].take())
}

#[test]
fn an_executor_killed_five_seconds_into_a_turn() {
    let script = format!(
        r#"read prompt; {INIT}; echo '{{"type":"assistant","message":{{"content":[]}}}}'; report $$; pause"#
    );
    let mut run = pipeward(&format!("{WATCHED} --name agent"), &script).start();
    run.send(prompt("hi"));
    let child = run.pids()[0];
    wait_until("five seconds", || run.status()["work"]["open_ms"].as_u64() >= Some(5000));
    signal(child, Signal::KILL);
    assert!(failed_result(&mut run, "child_exited").0.starts_with("agent: child killed by SIGKILL after "));
    assert_eq!(run.wait().end(), "signal 9");

    let exit = run.event("exit");
    assert_eq!(
        json!([exit["abnormal"], exit["work"]["method"], exit["work"]["last_progress"]["method"]]),
        json!([true, "turn", "assistant"])
    );
    assert!(exit["work"]["open_ms"].as_u64() >= Some(5000));
    assert_eq!(
        exit["stamps"].as_array().unwrap().iter().map(|stamp| &stamp["method"]).collect::<Vec<_>>(),
        ["user", "system/init", "assistant"]
    );
}

#[test]
fn a_child_that_never_reads_a_first_prompt_larger_than_the_pipe() {
    on_each_wiring(|wiring| {
        let mut run =
            pipeward("--stall-timeout 300ms --on-stall fail --grace 50ms", "pause").wired(wiring).start();
        run.send(prompt(&"x".repeat(1 << 20)));
        assert!(failed_result(&mut run, "stalled").0.contains("(not_reading)"));
        assert_eq!(run.wait().stdout, "");
    });
}

#[test]
fn endless_api_retry_notices() {
    let script = format!(
        r#"read prompt; {INIT}; while sleep 0.2; do echo '{{"type":"system","subtype":"api_retry","error_status":529}}'; done"#
    );
    let mut run =
        pipeward(&format!("{WATCHED} --stall-timeout 1500ms --on-stall fail --grace 500ms"), &script).start();
    run.send(prompt("hi"));
    assert!(failed_result(&mut run, "stalled").0.contains("(heartbeat_only)"));
    let finished = run.wait();
    assert_eq!((finished.end().as_str(), finished.stdout.as_str()), ("signal 15", ""));
    let stall = run.event("stall");
    assert_eq!(
        json!([stall["cause"], stall["action"], stall["last_progress"]["method"]]),
        json!(["heartbeat_only", "fail", "system/init"])
    );
}

#[test]
fn a_permission_question_left_open_far_past_the_stall_timeout() {
    let ask = r#"echo '{"type":"control_request","request_id":"q","request":{"subtype":"can_use_tool"}}'"#;
    let mut run = pipeward(
        &format!("{WATCHED} --stall-timeout 1s --on-stall kill"),
        &format!("read prompt; {INIT}; {ask}; read reply; {RESULT}; pause"),
    )
    .start();
    run.send(prompt("hi"));
    run.outlast(5000);
    assert_eq!(run.get("/healthz"), (200, "waiting\n".into()));
    run.send(json!({"type": "control_response", "response": {"subtype": "success", "request_id": "q"}}));
    assert_eq!([(); 3].map(|()| run.receive())[2]["subtype"], "success");
    assert_eq!(run.metric("request_duration_seconds_count", "turn"), 1.0);
}

#[test]
fn a_death_while_a_background_task_runs_is_abnormal() {
    let task = r#"echo '{"type":"system","subtype":"task_started","task_id":"b1"}'"#;
    let mut run = pipeward(WATCHED, &format!("read prompt; {INIT}; {task}; {RESULT}; pause")).start();
    run.send(prompt("hi"));
    while run.receive()["type"] != "result" {}
    assert_eq!(run.status()["state"], "working");
    run.resume();
    let finished = run.wait();
    assert_eq!((finished.end().as_str(), finished.stdout.as_str()), ("exit 0", ""));
    assert_eq!(
        json!([run.event("exit")["abnormal"], run.event("exit")["work"]["method"]]),
        json!([true, "background task"])
    );
}

#[test]
fn claudes_open_control_requests_fail_before_its_turn_does() {
    let mut run = pipeward("", "pause; echo 'Invalid API key' >&2; exit 1").start();
    run.send(prompt("hi"));
    run.send(json!({"type": "control_request", "request_id": "r1", "request": {"subtype": "interrupt"}}));
    run.resume();
    let response = run.receive()["response"].take();
    assert_eq!(json!([response["subtype"], response["request_id"]]), json!(["error", "r1"]));
    let data = failed_result(&mut run, "child_exited").1;
    assert_eq!(json!([data["delivered"], data["stderr"]]), json!([false, "Invalid API key"]));
}

#[test]
fn a_prompt_to_an_executor_that_cannot_start_fails() {
    for (options, first, failure) in [
        ("auto", prompt("hi").to_string(), "result"),
        ("claude", "plain".into(), "result"),
        ("codex", "plain".into(), "turn.failed"),
    ] {
        let mut run = setup(env!("CARGO_BIN_EXE_pipeward"))
            .args(&["run", "--dialect", options, "--", "no-such-agent"])
            .start();
        run.send(first);
        let message = run.receive();
        assert_eq!(json!([message["type"], message["pipeward"]["reason"]]), json!([failure, "spawn_failed"]));
    }
}

#[test]
fn an_exit_with_0_mid_turn_fails_it_in_the_dialects_own_words() {
    let cases = [
        (
            r#"{"id":0,"method":"initialize"}"#,
            r#"{"id":0,"result":{}}\n{"method":"turn/started","params":{"threadId":"a","turn":{"id":"t"}}}"#,
            "/params/turn/error/message",
        ),
        ("fix the bug", r#"{"type":"thread.started"}\n{"type":"turn.started"}"#, "/error/message"),
        ("", r#"{"type":"system","subtype":"init"}"#, "/errors/0"),
        (
            r#"{"jsonrpc":"2.0","id":1,"method":"session/prompt","params":{"sessionId":"a"}}"#,
            "",
            "/error/message",
        ),
    ];
    on_each_wiring(|wiring| {
        for (input, output, pointer) in cases {
            let mut run =
                pipeward("--name x", &format!("cat >/dev/null; printf '{output}\\n'")).wired(wiring).start();
            run.write(input);
            let finished = run.finish();
            let last: Value = serde_json::from_str(finished.stdout.lines().last().unwrap()).unwrap();
            assert!(
                last.pointer(pointer)
                    .and_then(Value::as_str)
                    .is_some_and(|text| text.starts_with("x: child exited with code 0")),
                "{last}"
            );
        }
    });
}

#[test]
fn a_plain_prompt_passes_untouched_and_its_eof_is_not_held() {
    let prompt = "\u{feff}Explain this:\n{\n  \"a\": 1\n}";
    for dialect in ["auto", "codex"] {
        let script =
            r#"cat >input; echo '{"type":"thread.started"}'; echo warning; echo '{"type":"turn.completed"}'"#;
        let mut run =
            pipeward(&format!("--dialect {dialect} --drain-timeout 1h --max-to-child 8"), script).start();
        run.write(prompt);
        let finished = run.finish();
        assert_eq!((finished.stdout.lines().count(), finished.stderr.as_str()), (2, "warning\n"));
        assert_eq!(run.file("input"), prompt);
    }
}
