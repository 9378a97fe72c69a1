//! Starts pipeward in a session of its own, so that no group signal can reach the tests.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use super::{Run, Stream};

/// Shell functions for the scripts. `pause` also ends the script when the test is over.
const PRELUDE: &str = r#"
answer() { printf '{"jsonrpc":"2.0","id":%s,"result":{}}\n' "$1"; }
report() { echo "$@" >&3; }
pause() { read -r _ <&3 || exit 99; }
fill() { head -c "$1" /dev/zero | tr '\0' x; }
large() { printf '{"result":{"text":"'; fill "$2"; printf '"},"jsonrpc":"2.0","id":%s}' "$1"; }
serve() { while read -r line; do id=${line##*'"id":'}; answer "${id%%[,\}]*}"; done; }
"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wiring {
    Pipes,
    /// What Node gives its children.
    Sockets,
}

pub fn on_each_wiring(test: impl Fn(Wiring)) {
    for wiring in [Wiring::Pipes, Wiring::Sockets] {
        eprintln!("with {wiring:?}");
        test(wiring);
    }
}

pub struct Setup {
    pub command: Command,
    pub dir: tempfile::TempDir,
    wiring: Wiring,
    stdio: [Option<Stdio>; 3],
}

/// `pipeward run OPTIONS -- sh -c SCRIPT`.
pub fn pipeward(options: &str, script: &str) -> Setup {
    invocation(&format!("run {options}")).script(script)
}

/// `pipeward ARGUMENTS`.
pub fn invocation(arguments: &str) -> Setup {
    setup(env!("CARGO_BIN_EXE_pipeward")).args(&arguments.split_whitespace().collect::<Vec<_>>())
}

/// Any program, with `$PIPEWARD` naming the binary and `$PRELUDE` holding the shell functions.
pub fn setup(program: &str) -> Setup {
    let dir = tempfile::tempdir().unwrap();
    let mut command = Command::new(program);
    command.current_dir(&dir).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command.env("HOME", dir.path()).env("PIPEWARD", env!("CARGO_BIN_EXE_pipeward")).env("PRELUDE", PRELUDE);
    Setup { command, dir, wiring: Wiring::Pipes, stdio: [None, None, None] }
}

impl Setup {
    pub fn args(mut self, arguments: &[&str]) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn script(self, script: &str) -> Self {
        self.args(&["--", "sh", "-c", &format!("{PRELUDE}{script}")])
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.dir.path().join(name), content).unwrap();
        self
    }

    pub fn wired(self, wiring: Wiring) -> Self {
        Self { wiring, ..self }
    }

    /// Gives descriptor 0, 1 or 2 something else than the usual.
    pub fn stdio(mut self, number: usize, stdio: impl Into<Stdio>) -> Self {
        self.stdio[number] = Some(stdio.into());
        self
    }

    pub fn start(self) -> Run {
        let Self { mut command, dir, wiring, stdio: [stdin, stdout, stderr] } = self;
        let channel = || -> (OwnedFd, OwnedFd) {
            match wiring {
                Wiring::Pipes => {
                    std::io::pipe().map(|(reader, writer)| (reader.into(), writer.into())).unwrap()
                }
                Wiring::Sockets => {
                    UnixStream::pair().map(|(reader, writer)| (reader.into(), writer.into())).unwrap()
                }
            }
        };
        let (input, output) = (channel(), channel());
        let (ours_in, ours_out) =
            (stdin.is_none().then(|| Stream::new(input.1)), stdout.is_none().then(|| Stream::new(output.0)));
        command.stdin(stdin.unwrap_or(input.0.into())).stdout(stdout.unwrap_or(output.1.into()));
        command.stderr(stderr.unwrap_or_else(|| File::create(dir.path().join("stderr")).unwrap().into()));

        let (side, theirs) = UnixStream::pair().unwrap();
        let number = theirs.as_raw_fd();
        // SAFETY: the closure makes only async-signal-safe calls.
        unsafe {
            command.pre_exec(move || {
                // The tests themselves may have been started in the background, with signals ignored.
                for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP] {
                    libc::signal(signal, libc::SIG_DFL);
                }
                libc::setsid();
                // Makes stdin the controlling terminal, if it is a terminal.
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                libc::dup2(number, 3);
                libc::fcntl(3, libc::F_SETFD, 0);
                Ok(())
            });
        }
        Run {
            process: command.spawn().unwrap(),
            stdin: ours_in,
            stdout: ours_out,
            side: Stream::new(side),
            dir,
        }
    }
}
