//! pipeward's own log lines.

use std::fmt::{self, Write};

use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::Stderr;
use super::record::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogLevel {
    Off,
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn init(level: LogLevel, format: LogFormat, transport: &str, stderr: Stderr) {
    let filter = match level {
        LogLevel::Off => LevelFilter::OFF,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
    };
    let lines = Lines { format, transport: transport.into(), stderr };
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(filter).with(lines));
}

struct Lines {
    format: LogFormat,
    transport: String,
    stderr: Stderr,
}

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = Message::default();
        event.record(&mut message);
        let level = *event.metadata().level();
        let mut line = match self.format {
            LogFormat::Json => {
                let level = level.as_str().to_ascii_lowercase();
                serde_json::json!({"ts": Timestamp::now(), "level": level, "transport": self.transport, "message": message.0}).to_string()
            }
            LogFormat::Text => {
                let marker = if level == Level::WARN { "warning: " } else { "" };
                format!("pipeward: {}: {marker}{}", self.transport, message.0.replace(char::is_control, " "))
            }
        };
        line.push('\n');
        self.stderr.line(line.as_bytes());
    }
}

#[derive(Default)]
struct Message(String);

impl Visit for Message {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.0, "{value:?}"),
            name => write!(self.0, " {name}={value:?}"),
        };
    }
}
