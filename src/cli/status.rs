//! `pipeward status`: the registry as a table.

use std::process::ExitCode;

use crate::config::StateOptions;

#[derive(Debug, clap::Args)]
pub struct Status {
    /// Print one line of JSON instead
    #[arg(long)]
    json: bool,
    /// Show it again every second
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    state: StateOptions,
}

impl Status {
    pub fn main(&self) -> ExitCode {
        super::OWN_FAILURE.into()
    }
}
