//! `--on-event`.

use rustix::process::{Pid, Signal};
use serde_json::json;

use crate::support::*;

fn hooked(hook: &str, options: &str, script: &str) -> Run {
    let launcher = format!(r#"exec "$PIPEWARD" run --on-event "$HOOK" {options} -- sh -c "$PRELUDE$SCRIPT""#);
    setup("sh").args(&["-c", &launcher]).env("HOOK", hook).env("SCRIPT", script).start()
}

/// Stays until the test's directory is removed, or the time limit ends it.
const HANG: &str = "while [ -e stderr ]; do sleep 0.1; done";

#[test]
fn hooks_get_the_same_events_as_the_journal() {
    let mut run = hooked(
        "cat >>events",
        "--journal journal --stall-timeout 200ms",
        "read a; echo SECRET >&2; pause; answer 1; pause; exit 2",
    );
    run.send(call(1));
    for kind in ["stall", "recover"] {
        run.event(kind);
        run.resume();
    }
    run.finish();
    wait_until("four events", || run.file("events").lines().count() == 4);
    let (mut hooked, mut journalled) = (run.records("events"), run.records("journal"));
    hooked.sort_by_key(|event| event["ts"].to_string());
    journalled.retain(|record| record["event"].is_string());
    assert_eq!(hooked, journalled);
    assert_eq!(
        hooked.iter().map(|event| &event["event"]).collect::<Vec<_>>(),
        ["start", "stall", "recover", "exit"]
    );
    assert_eq!(
        json!([hooked[1]["open"], hooked[1]["work"]["method"], hooked[1]["work"]["id"]]),
        json!([1, "tools/call", 1])
    );
    assert!(!run.file("events").contains("SECRET"));
}

#[test]
fn stderr_is_in_events_only_when_shared() {
    let mut run = pipeward("--journal journal --share-stderr", "echo 'bad token=abc' >&2; exit 1").start();
    run.finish();
    assert_eq!(run.event("exit")["stderr"], "bad token=[redacted]");
}

#[test]
fn the_exit_hook_outlives_pipeward_and_its_group() {
    let mut run = hooked("until [ -e go ]; do sleep 0.01; done; cat >>events", "", "read a; exit 1");
    run.send(call(1));
    run.failure(1, "child_exited");
    // Some gateways do this the moment they see the end.
    rustix::process::kill_process_group(Pid::from_child(&run.process), Signal::KILL).unwrap();
    // No hook holds stdout or descriptor 3.
    run.wait();
    assert_eq!(run.side.rest(), b"");
    std::fs::write(run.dir.path().join("go"), "").unwrap();
    wait_until("the exit event", || run.file("events").contains(r#""event":"exit""#));
}

#[test]
fn hung_hooks_are_bounded_hold_nothing_up_and_are_killed() {
    let hook = format!("echo $$ >>pids; cat >>events; setsid sh -c '{HANG}' & echo $! >>helpers; {HANG}");
    let mut run = hooked(&hook, "--stall-timeout 20ms --on-stall fail --dialect jsonrpc", "cat >/dev/null");
    for id in 0..10 {
        run.send(call(id));
        run.failure(id, "stalled");
    }
    assert!(run.finish().stderr.contains("missed 7 of the events"));
    wait_until("the hooks", || run.file("helpers").lines().count() == 5);
    assert!(run.file("events").contains(r#""event":"exit""#));
    let pids: Vec<i32> =
        (run.file("pids") + &run.file("helpers")).lines().map(|pid| pid.parse().unwrap()).collect();
    wait_until("the time limit", || !pids.iter().copied().any(is_alive));
}

#[test]
fn a_hook_that_fails_or_prints_costs_a_warning() {
    let mut run = hooked("echo noise; no-such-hook", "", "serve");
    wait_until("the warning", || run.file("stderr").contains("hook exited with code 127"));
    run.send(call(1));
    assert_eq!(run.receive(), answer(1));
    assert_eq!(run.finish().stdout, "");
}
