//! Usage.

use crate::support::*;

fn invoke(arguments: &str) -> Finished {
    setup(env!("CARGO_BIN_EXE_pipeward"))
        .args(&arguments.split_whitespace().collect::<Vec<_>>())
        .start()
        .finish()
}

#[test]
fn bad_usage_exits_125_and_says_what_to_change() {
    let cases = [
        ("", "Usage"),
        ("run", "<CMD>"),
        ("run --grace 2 -- true", "as in 2s"),
        ("run --grase 2s -- true", "--grace"),
        ("run --max-queue lots -- true", "512KiB"),
        ("run --dialect xml -- true", "jsonrpc"),
        ("run --metrics nowhere -- true", "HOST:PORT"),
        ("run --oom-score-adj -2000 -- true", "-1000"),
        ("run --dialect raw --framing content-length -- true", "no messages to reframe"),
    ];
    for (arguments, hint) in cases {
        let finished = invoke(arguments);
        assert_eq!((finished.end().as_str(), finished.stdout.as_str()), ("exit 125", ""), "{arguments}");
        assert!(finished.stderr.contains(hint), "{arguments}: {}", finished.stderr);
    }
}

#[test]
fn what_follows_the_command_is_the_commands() {
    for arguments in ["run -- echo --grace 1 -- --help", "run echo --grace 1 -- --help"] {
        assert_eq!(invoke(arguments).stdout, "--grace 1 -- --help\n");
    }
}

#[test]
fn the_reference_lists_every_option_and_no_other() {
    let options = |text: &str, lead: &str| -> Vec<String> {
        let names =
            text.lines().filter_map(|line| line.trim_start().strip_prefix(lead)?.split([' ', '`']).next());
        let mut names: Vec<String> = names.map(String::from).collect();
        names.sort();
        names.dedup();
        names
    };
    let help = invoke("run --help").stdout;
    assert!(help.contains("Examples:"));
    assert_eq!(options(include_str!("../../docs/reference.md"), "| `--"), options(&help, "--"));
}
