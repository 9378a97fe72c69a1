//! The link over a network that fails.

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

const NETWORKED: [&str; 2] = [SOCKETS[1], SOCKETS[2]];

#[test]
fn messages_cross_a_cutting_relay_exactly_once_and_in_order() {
    for url in NETWORKED {
        let server =
            server(url, "--link --dialect jsonrpc --max-sessions 1 --max-frame 4000", "exec tee seen")
                .start();
        let network = Network::to(&server, Weather::Cutting(150_000));
        let mut client = network.client("");
        let line = |number: usize| {
            format!(
                "{{\"jsonrpc\":\"2.0\",\"method\":\"n\",\"params\":[{number},\"{}\"]}}\n",
                "é".repeat([3, 1500, 90_000][number % 3])
            )
        };
        let stream: String = (0..60).map(line).collect();
        client.write(&stream);
        client.eof();
        assert!(client.out().rest() == stream.as_bytes() && server.file("seen") == stream);
        assert_eq!(client.wait().end(), "exit 0");
        assert!(
            server.metric("link_resumes_total", "") > 20.0
                && server.metric("chunks_total", "to_child") > 1000.0
        );
    }
}

#[test]
fn a_question_outlives_a_cut_and_nothing_stalls_meanwhile() {
    let script = r#"read -r _; echo '{"jsonrpc":"2.0","id":"q","method":"elicitation/create"}'; read -r reply; report "$reply"; answer 1; serve"#;
    for (url, weather) in NETWORKED.into_iter().zip([Weather::Down, Weather::Black]) {
        let options = "--heartbeat 200ms --handshake-timeout 2s --stall-timeout 1s --on-stall kill";
        let mut server = server(url, &format!("--link {options}"), script).start();
        let network = Network::to(&server, Weather::Fair);
        let mut client = network.client(options);
        client.send(call(1));
        assert_eq!(client.receive()["id"], "q");
        network.turn(weather);
        client.send(answer("q"));
        client.send(call(2));
        for end in [&client, &server] {
            assert_eq!(
                end.event("link_down")["cause"],
                if weather == Weather::Down { "closed" } else { "silent" }
            );
            assert_eq!((end.metric("links", "down"), end.metric("children", "blocked")), (1.0, 1.0));
        }
        client.outlast(1500);
        network.turn(Weather::Fair);
        assert_eq!(server.side.line(), answer("q").to_string());
        assert_eq!([client.receive(), client.receive()], [answer(1), answer(2)]);
        assert!(client.metric("link_resumes_total", "") >= 1.0);
    }
}

#[test]
fn a_child_is_slowed_while_the_link_is_down_and_loses_nothing() {
    let script = r#"read -r _; report read; pause; seq -f "{\"jsonrpc\":\"2.0\",\"method\":\"n\",\"params\":[%.0f,\"$(fill 900)\"]}" 30000"#;
    let mut server = server(SOCKETS[1], "--link --max-queue 1MiB", script).start();
    let network = Network::to(&server, Weather::Fair);
    let mut client = network.client("");
    client.send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
    server.side.line();
    network.turn(Weather::Down);
    server.resume();
    wait_until("backpressure", || server.metric("backpressure_seconds_total", "to_gateway") > 0.0);
    assert!(server.metric("queue_bytes", "to_gateway") < 1.5e6);
    network.turn(Weather::Fair);
    for number in 1..=30_000 {
        assert!(client.out().line().contains(&format!("[{number},")));
    }
    assert_eq!(client.wait().end(), "exit 0");
}

#[test]
fn an_exit_while_the_link_is_down_waits_for_the_resume() {
    let mut server = server(SOCKETS[1], "--link", "read -r _; report read; pause; answer 1; exit 7").start();
    let network = Network::to(&server, Weather::Fair);
    let mut client = network.client("");
    client.send(call(1));
    server.side.line();
    network.turn(Weather::Down);
    server.resume();
    wait_until("the exit", || server.metric("child_exits_total", "error") == 1.0);
    network.turn(Weather::Fair);
    assert_eq!((client.receive(), client.wait().end()), (answer(1), "exit 7".into()));
    wait_until("the session ends", || server.sessions() == 0);
}

#[test]
fn past_the_resume_window_open_work_fails_and_the_child_is_stopped() {
    let mut server = server(
        SOCKETS[1],
        "--link --resume-window 200ms --grace 50ms",
        "read -r _; report $$; exec sleep 300",
    )
    .start();
    let network = Network::to(&server, Weather::Fair);
    let mut client = network.client("--resume-window 2s");
    client.send(call(1));
    let child = server.pids()[0];
    network.turn(Weather::Down);
    client.event("link_down");
    client.send(call(2));
    assert_eq!(client.failure(1, "link_lost")["data"]["delivered"], true);
    assert_eq!(client.failure(2, "link_lost")["data"]["delivered"], false);
    assert_eq!(client.wait().end(), "exit 125");
    wait_until("the child is gone", || !is_alive(child) && server.sessions() == 0);
    assert_eq!(
        (&server.event("link_lost")["cause"], server.metric("failures_total", "link_lost")),
        (&json!("expired"), 1.0)
    );
}

#[test]
fn a_restarted_server_runs_nothing_again() {
    let mut first = server(SOCKETS[0], "--link", "read -r _; report read; exec sleep 300").start();
    let mut client = first.client("--link");
    client.send(call(1));
    first.side.line();
    signal(first.pid(), Signal::KILL);
    first.wait();
    let second = server(&first.url(), "--link", "echo >spawned").start();
    assert!(client.failure(1, "link_lost")["message"].as_str().unwrap().contains("unknown_session"));
    assert_eq!(second.file("spawned"), "");
}

#[test]
fn a_carrier_command_is_run_again_after_each_loss() {
    for url in SOCKETS {
        let mut server =
            server(url, "--link --token-file token", "read -r _; report read; pause; answer 1; serve")
                .file("token", "word")
                .start();
        let carrier = format!(r#"report $$; exec "$PIPEWARD" connect --token-file token {}"#, server.url());
        let mut client = invocation("connect --link").script(&carrier).file("token", "word").start();
        client.send(call(1));
        server.side.line();
        for _ in 0..3 {
            signal(client.pids()[0], Signal::KILL);
        }
        server.resume();
        assert_eq!(client.receive(), answer(1));
        let last = client.pids()[0];
        assert_eq!((client.finish().end().as_str(), is_alive(last)), ("exit 0", false));
    }
}

#[test]
fn a_signal_does_not_wait_for_the_resume_window() {
    let server = server(SOCKETS[1], "--link", "serve").start();
    let network = Network::to(&server, Weather::Fair);
    let mut client = network.client("--grace 50ms");
    client.event("link_up");
    network.turn(Weather::Down);
    signal(client.pid(), Signal::TERM);
    assert_eq!(client.wait().end(), "signal 15");
}

#[test]
fn a_stalled_peer_is_told_from_a_lost_network() {
    let server = server(SOCKETS[0], "--link --heartbeat 200ms", "serve").start();
    let client = server.client(&format!("--link {WATCHED} --heartbeat 200ms"));
    client.event("link_up");
    signal(server.pid(), Signal::STOP);
    assert_eq!(client.event("link_down")["cause"], "silent");
    signal(server.pid(), Signal::CONT);
    wait_until("the peer owns up", || client.metric("link_peer_delay_seconds", "") > 0.7);
    assert!(server.metric("scheduling_delay_seconds", "") > 0.7);
}

#[test]
fn a_signal_that_has_arrived_does_not_shorten_the_window() {
    let mut server = server(SOCKETS[1], "--link", "trap '' INT; report ready; serve").start();
    let network = Network::to(&server, Weather::Fair);
    let mut client = network.client("--grace 50ms");
    server.side.line();
    client.event("link_up");
    signal(client.pid(), Signal::INT);
    for id in [1, 2] {
        client.send(call(id));
        assert_eq!(client.receive(), answer(id));
    }
    network.turn(Weather::Down);
    client.event("link_down");
    client.outlast(300);
    network.turn(Weather::Fair);
    client.send(call(3));
    assert_eq!(client.receive(), answer(3));
}

#[test]
fn a_cut_in_a_record_in_front_of_a_plain_connect_is_only_a_cut() {
    for url in SOCKETS {
        let server = server(url, "--link", "head -n 1 >/dev/null; answer 1; cat").start();
        let carrier = format!(r#"dd bs=1 count=5000 2>/dev/null | "$PIPEWARD" connect {}"#, server.url());
        let mut client = invocation("connect --link --max-frame 1000").script(&carrier).start();
        client.send(large_call(1, 12_000));
        assert_eq!(client.receive(), answer(1));
    }
}
