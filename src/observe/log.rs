//! pipeward's own log lines.

use std::cell::RefCell;
use std::fmt::{self, Write};
use std::rc::Rc;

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

thread_local! {
    /// Its transport's name, and its number.
static SESSION: RefCell<Option<(Rc<str>, u64)>> = const { RefCell::new(None) };
}

/// Marks what `work` logs as being about one session of a server.
pub async fn in_session<T>(name: Rc<str>, number: u64, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    std::future::poll_fn(|cx| {
        let outer = SESSION.replace(Some((name.clone(), number)));
        let outcome = work.as_mut().poll(cx);
        SESSION.set(outer);
        outcome
    })
    .await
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
        let (name, session) = SESSION.try_with(|session| session.borrow().clone()).ok().flatten().unzip();
        let transport = name.as_deref().unwrap_or(&self.transport);
        let mut line = match self.format {
            LogFormat::Json => {
                let level = level.as_str().to_ascii_lowercase();
                let mut line = serde_json::json!({"ts": Timestamp::now(), "level": level, "transport": transport, "message": message.0});
                if let Some(session) = session {
                    line["session"] = session.into();
                }
                line.to_string()
            }
            LogFormat::Text => {
                let marker = if level == Level::WARN { "warning: " } else { "" };
                let session = session.map_or(String::new(), |session| format!("session {session}: "));
                format!(
                    "pipeward: {}: {marker}{session}{}",
                    transport,
                    message.0.replace(char::is_control, " ")
                )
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
