//! The options with which pipeward does more for an MCP server than relay.

use std::time::Duration;

use super::units::{self, Limit};
use crate::relay::{CareSettings, DialectChoice, Restart};

/// What may be added to the messages.
#[derive(Clone, Debug, clap::Args)]
pub struct AdditionOptions {
    /// Send made-up progress this often on a request that has a progress token, until it is answered or stalled
    #[arg(long, value_name = "DURATION", default_value = "off", value_parser = units::timeout, help_heading = "Healing (MCP only)")]
    pub keepalive: Limit,

    /// Put a sequence number, the time and the latency in each message's `_meta`
    #[arg(long, help_heading = "Healing (MCP only)")]
    pub stamp_meta: bool,
}

/// When one child is followed by another.
#[derive(Clone, Debug, clap::Args)]
pub struct RevivalOptions {
    /// Start a new child when this one ends, and give it the session's state. No call is ever run twice
    #[arg(long, value_name = "WHEN", default_value = "never", help_heading = "Healing (MCP only)")]
    pub restart: Restart,

    /// How long a call waits for a new child before it fails with the last one's cause of death
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = units::duration, help_heading = "Healing (MCP only)")]
    pub restart_wait: Duration,

    /// The pause before a restart doubles from 100ms up to this
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = units::interval, help_heading = "Healing (MCP only)")]
    pub max_backoff: Duration,

    /// Stop a child that has had nothing to do for this long, and start it again on the next request
    #[arg(long, value_name = "DURATION", default_value = "off", value_parser = units::timeout, help_heading = "Healing (MCP only)")]
    pub idle_stop: Limit,
}

impl AdditionOptions {
    pub fn settings(&self) -> CareSettings {
        CareSettings { keepalive: self.keepalive.0, stamp_meta: self.stamp_meta, ..CareSettings::default() }
    }
}

impl RevivalOptions {
    pub fn added_to(&self, care: CareSettings) -> CareSettings {
        let &Self { restart, restart_wait, max_backoff, idle_stop } = self;
        // Only so that sidecars differ.
        let seed = std::process::id().into();
        CareSettings { restart, restart_wait, max_backoff, idle_stop: idle_stop.0, seed, ..care }
    }
}

pub(super) fn check(care: &CareSettings, dialect: DialectChoice) -> Result<(), String> {
    let name = match dialect {
        DialectChoice::Fixed(profile) if !profile.can_be_healed => profile.name,
        DialectChoice::Raw => "raw",
        _ => return Ok(()),
    };
    care.asked_for()
        .first()
        .map_or(Ok(()), |option| Err(format!("{option} works only with MCP, and --dialect is {name}")))
}
