//! Content-Length framing, and raw bytes.

use crate::support::*;

fn framed(message: impl std::fmt::Display) -> String {
    let body = message.to_string();
    format!("Content-Length: {}\r\n\r\n{body}", body.len())
}

#[test]
fn the_two_sides_may_differ() {
    let pretty = format!("{:#}", answer("é"));
    let mut run = pipeward("--child-framing content-length", "cat >input; cat output")
        .file("output", format!("banner\n{}", framed(&pretty)))
        .start();
    run.send(call("é"));
    let finished = run.finish();
    assert_eq!((finished.stdout, finished.stderr.as_str()), (pretty.replace('\n', "") + "\n", "banner\n"));
    assert_eq!(run.file("input"), framed(call("é")));

    let mut run = pipeward("--framing content-length", "cat >input; cat output")
        .file("output", format!("{}\r\n", answer(1)))
        .start();
    run.write(framed(format!("{:#}", call(1))));
    assert_eq!(run.finish().stdout, framed(answer(1)));
    assert_eq!(run.file("input"), format!("{:#}", call(1)).replace('\n', "") + "\n");
}

#[test]
fn with_headers_on_both_sides_they_pass_unchanged_and_failures_are_framed() {
    let typed = |message: String| {
        format!("Content-Type: application/vscode-jsonrpc; charset=utf-8\r\n{}", framed(message + "\n"))
    };
    let (request, response) = (typed(format!("{:#}", call(1))), typed(format!("{:#}", answer(1))));
    let options = "--framing content-length --child-framing content-length";
    let mut run = pipeward(options, "cat >input; cat output").file("output", &response).start();
    run.write(format!("{request}{}", framed(call(2))));
    let output = run.finish().stdout;
    assert_eq!(run.file("input"), format!("{request}{}", framed(call(2))));
    let failure = output.strip_prefix(&response).unwrap();
    let body = failure.split_once("\r\n\r\n").unwrap().1;
    assert_eq!(failure, framed(body));
    assert!(body.contains("child_exited"));
}

#[test]
fn unexpected_headers_get_a_warning_that_names_the_option() {
    let mut run = pipeward("", "read a; read b; cat output; pause")
        .file("output", framed(answer(1)) + &framed(answer(2)))
        .start();
    (1..=2).for_each(|id| run.send(call(id)));
    (1..=2).for_each(|id| assert_eq!(run.receive(), answer(id)));
    run.resume();
    assert_eq!(run.wait().stderr.matches("--child-framing content-length").count(), 1);
}

#[test]
fn raw_passes_any_bytes_at_any_size() {
    let binary: Vec<u8> =
        (0..3_000_000u32).map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let document = format!("{{\"prompt\":\n\"{}\"}}", "x".repeat(5000)).into_bytes();
    let inputs = [
        ("--dialect raw", &binary),
        ("", &binary),
        ("", &document),
        ("", &b"{\"method\":\"GET\"}".to_vec()),
        ("", &framed(call(1)).into_bytes()),
    ];
    on_each_wiring(|wiring| {
        for (options, input) in &inputs {
            let mut run =
                pipeward(&format!("--max-to-child 1KiB --max-to-gateway 1KiB {options}"), "cat; printf end")
                    .wired(wiring)
                    .start();
            run.write(input);
            run.eof();
            assert!(run.out().rest() == [input, &b"end"[..]].concat());
        }
    });
}

#[test]
fn raw_streams_without_waiting_for_a_newline() {
    let mut run = pipeward("", "printf 'name? '; head -c 3; pause").start();
    run.out().until(b"name? ");
    run.write("abc");
    assert_eq!(run.out().until(b"c"), b"abc");
}

#[test]
fn in_raw_a_closed_stdout_is_passed_on_and_a_lost_reader_costs_only_stdout() {
    on_each_wiring(|wiring| {
        let mut run = pipeward("--dialect raw", "echo last; exec >&-; pause; exit 5").wired(wiring).start();
        assert_eq!(run.out().rest(), b"last\n");
        run.resume();
        assert_eq!(run.wait().end(), "exit 5");

        let mut run = pipeward("--dialect raw --grace 0s", "yes; report $?; read -r line; report $line")
            .wired(wiring)
            .start();
        run.stdout = None;
        assert_eq!(run.side.line(), "141");
        run.send("still here");
        assert_eq!(run.side.line(), "still here");
        assert_eq!(run.wait().end(), "exit 0");
    });
}

#[test]
fn a_message_before_the_gateway_speaks_spoils_nothing() {
    let early = r#"{"jsonrpc":"2.0","method":"hello"}"#;
    let options = "--framing content-length --child-framing content-length --log-level info";
    let mut run = pipeward(options, "cat early; cat >/dev/null; cat late")
        .file("early", framed(early))
        .file("late", framed(answer(1)))
        .start();
    assert_eq!(run.out().until(b"}"), framed(early).as_bytes());
    run.write(framed(call(1)));
    let finished = run.finish();
    assert_eq!(finished.stdout, framed(answer(1)));
    assert!(finished.stderr.contains("the dialect is mcp"));

    let mut run = pipeward("", "cat early; read a; answer 1").file("early", early).start();
    run.out().until(b"}");
    run.send(call(1));
    let rest = run.finish().stdout;
    assert!(rest.starts_with('\n') && !rest.contains("error"), "{rest}");
}

#[test]
fn a_command_with_no_input_outlives_the_rest_of_its_pipeline() {
    let mut run = pipeward(
        "--grace 0s --log-level info",
        "trap '' PIPE; while echo line; do :; done; report lost; pause",
    )
    .start();
    run.eof();
    run.out().line();
    run.stdout = None;
    assert_eq!(run.side.line(), "lost");
    run.resume();
    assert!(!run.wait().stderr.contains("stopping"));
}
