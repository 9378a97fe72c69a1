//! The command line, and the wiring of the parts for each command.

mod connect;
mod exporter;
mod run;
mod serve;
mod stage;
mod status;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};

use self::connect::Connect;
use self::exporter::Exporter;
use self::run::Run;
use self::serve::Serve;
use self::status::Status;
use crate::dialect::{self, Failure, Reason};
use crate::link::{Fault, code};
use crate::process;
use crate::transport::Guest;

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

const SERVE_EXAMPLES: &str = "\
Examples:
  Give each WebSocket client an MCP server of its own:
    pipeward serve --listen ws://127.0.0.1:8080 -- uvx mcp-server-git

  Keep an agent alive through lost connections, for `pipeward connect --link`:
    pipeward serve --link --listen tcp://0.0.0.0:7000 --token-file token -- codex app-server

SIGTERM lets open work finish first. The exit status is 0, or 125 if it cannot start.";

const CONNECT_EXAMPLES: &str = "\
Examples:
  Reach a WebSocket server from a client that knows only stdio:
    pipeward connect --token-file token wss://tools.example.com/mcp

  Reach `pipeward serve --link --listen unix:agent.sock` through ssh, and resume when ssh dies:
    pipeward connect --link -- ssh build-box pipeward connect unix:agent.sock

With --link the exit status is the child's. 125 says that the other end could not be reached, or was lost.";

/// A sidecar for MCP servers and agent executors: what worked still works, every failure gets an answer
/// that says why, and nothing is orphaned.
#[derive(Debug, Parser)]
#[command(
    version,
    max_term_width = 110,
    after_help = "Example:\n  pipeward run -- npx -y @modelcontextprotocol/server-everything\n\nSee `pipeward COMMAND --help` for the options."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Start a command, and relay between its stdio and pipeward's
    #[command(after_help = RUN_EXAMPLES, override_usage = "pipeward run [OPTIONS] -- CMD...", args_override_self = true)]
    Run(Run),

    /// Listen on a socket, and start a command for each session
    #[command(after_help = SERVE_EXAMPLES, override_usage = "pipeward serve --listen URL [OPTIONS] -- CMD...", args_override_self = true)]
    Serve(Serve),

    /// Relay between pipeward's stdio and a remote end
    #[command(after_help = CONNECT_EXAMPLES, override_usage = "pipeward connect [OPTIONS] URL\n       pipeward connect --link [OPTIONS] -- CMD...", args_override_self = true)]
    Connect(Connect),

    /// Be the one scrape target for all sidecars of this user on this host
    #[command(
        after_help = "Examples:\n  pipeward exporter --listen 127.0.0.1:9464",
        args_override_self = true
    )]
    Exporter(Exporter),

    /// Show what each sidecar is doing, the worst first, and which children died lately
    #[command(
        after_help = "Examples:\n  pipeward status --watch\n  pipeward status --json | jq .exits",
        args_override_self = true
    )]
    Status(Status),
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
        Ok(Command::Run(run)) => run.main(),
        Ok(Command::Serve(serve)) => serve.main(),
        Ok(Command::Connect(connect)) => connect.main(),
        Ok(Command::Exporter(exporter)) => exporter.main(),
        Ok(Command::Status(status)) => status.main(),
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() { OWN_FAILURE.into() } else { ExitCode::SUCCESS }
        }
    }
}

fn parse(arguments: Vec<OsString>) -> Result<Command, clap::Error> {
    let command = Cli::try_parse_from(arguments)?.command;
    let checked = match &command {
        Command::Run(run) => run.check(),
        Command::Serve(serve) => serve.check(),
        Command::Connect(connect) => connect.check(),
        Command::Exporter(_) | Command::Status(_) => Ok(()),
    };
    checked.map_err(|text| Cli::command().error(ErrorKind::ArgumentConflict, text))?;
    Ok(command)
}

/// How a request fails that found no session.
fn reason_for(fault: &Fault) -> Reason {
    if fault.code == code::OVERLOADED { Reason::Overloaded } else { Reason::Unreachable }
}

async fn turn_away(guest: Guest, fault: &Fault, name: &str) {
    let message = format!("{name}: {}", fault.message);
    let failure =
        Failure { message: &message, reason: reason_for(fault), delivered: false, exit: None, stderr: None };
    guest.turn_away(fault, |line| dialect::turn_away(line, &failure)).await;
}
