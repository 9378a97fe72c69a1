//! The command line, and the wiring of the parts for each command.

mod run;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};

use crate::config::{ChildOptions, Options, StdioOptions};
use crate::process;

/// The exit status for pipeward's own failures, as `env` and `timeout` use it.
const OWN_FAILURE: u8 = 125;

const RUN_EXAMPLES: &str = "\
Examples:
  Put it in front of an MCP server:
    pipeward run -- npx -y @modelcontextprotocol/server-everything

  Fail one oversized result, rather than let the client drop the connection:
    pipeward run --max-to-gateway 9MiB -- uvx mcp-server-git

  End an agent's turn with an error when it has got nowhere for ten minutes:
    pipeward run --stall-timeout 10m --on-stall fail -- codex app-server

  Let Prometheus scrape it, and keep a record of every message:
    pipeward run --name git --metrics 127.0.0.1:9464 --journal git.jsonl -- uvx mcp-server-git

Sizes are bytes or have a unit (512KiB, 10MB). Durations need a unit (500ms, 90s, 5m).
The exit status is the child's; 125 is pipeward's own failure, 126 and 127 a command that cannot start.
PIPEWARD_DISABLE=1 runs the command directly.";

/// A sidecar for MCP servers and agent executors: what worked still works, every failure gets an answer
/// that says why, and nothing is orphaned.
#[derive(Debug, Parser)]
#[command(
    version,
    max_term_width = 110,
    after_help = "Example:\n  pipeward run -- npx -y @modelcontextprotocol/server-everything\n\nSee `pipeward run --help` for the options."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Start a command, and relay between its stdio and pipeward's
    #[command(after_help = RUN_EXAMPLES, override_usage = "pipeward run [OPTIONS] -- CMD...", args_override_self = true)]
    Run {
        /// The program to start, and its arguments
        #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
        command: Vec<OsString>,

        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        child: ChildOptions,
        #[command(flatten)]
        stdio: StdioOptions,
    },
}

/// Runs the `pipeward` command line.
///
/// This must be the whole of a program's `main`: it takes over the process's signals and stdio, starts
/// the same executable again as the child's guardian, and may end the process by a signal.
pub fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    if let [name, argument] = &arguments[..] {
        let outcome = match name.as_bytes() {
            name if name == process::GUARDIAN_NAME.to_bytes() => {
                Some(process::guard(&argument.to_string_lossy()).map(|()| 0))
            }
            name if name == process::MINDER_NAME.to_bytes() => Some(process::mind(argument)),
            _ => None,
        };
        if let Some(outcome) = outcome {
            return outcome.map_or(OWN_FAILURE, |code| code as u8).into();
        }
    }
    match parse(arguments) {
        Ok(Command::Run { command, options, child, stdio }) => run::run(&options, &child, &stdio, &command),
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() { OWN_FAILURE.into() } else { ExitCode::SUCCESS }
        }
    }
}

fn parse(arguments: Vec<OsString>) -> Result<Command, clap::Error> {
    let command = Cli::try_parse_from(arguments)?.command;
    let Command::Run { options, .. } = &command;
    options.check().map_err(|text| Cli::command().error(ErrorKind::ArgumentConflict, text))?;
    Ok(command)
}
