//! The `pipeward` command.

fn main() -> std::process::ExitCode {
    pipeward::main()
}
