//! `pipeward run`: the relay between pipeward's own stdio and a child.

use std::cell::RefCell;
use std::ffi::OsString;
use std::future::poll_fn;
use std::io::{self, Write};
use std::pin::pin;
use std::process::ExitCode;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Instant;

use super::OWN_FAILURE;
use crate::config::{ChildOptions, Options, StdioOptions};
use crate::driver::{ChildStderr, Driver, Stream};
use crate::observe::{self, Hook, Stderr, Watch};
use crate::process::{self, Ended, Hooks, Launch, Signals, Spare};
use crate::relay::{Both, Direction, Obituary, READ_WAIT, Relay, Settings};
use crate::sys::{self, Status};
use crate::transport;

pub fn run(options: &Options, child: &ChildOptions, stdio: &StdioOptions, command: &[OsString]) -> ExitCode {
    if let Some((program, arguments)) = command.split_first().filter(|_| is_disabled()) {
        let error = process::exec_directly(program, arguments);
        let _ = writeln!(io::stderr(), "pipeward: {}", error.text);
        return ExitCode::from(error.code as u8);
    }
    let settings = Settings { exit_with_parent: stdio.exit_with_parent, ..options.relay_settings(command) };
    let stderr = Stderr::new();
    observe::log::init(options.log_level, options.log_format, &settings.name, stderr.clone());

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build_local(Default::default());
    let outcome = runtime.and_then(|runtime| {
        let outcome = runtime.block_on(relay(options, child, settings, command, &stderr));
        runtime.shutdown_background();
        outcome
    });
    let status = outcome.unwrap_or_else(|error| {
        tracing::error!("cannot set up the relay: {error}");
        Status::Code(OWN_FAILURE.into())
    });
    stderr.flush();
    match status {
        Status::Code(code) => ExitCode::from(code as u8),
        Status::Signal(signal) => {
            if !stdio.signal_exit_code {
                sys::die_by(signal);
            }
            ExitCode::from(status.as_code() as u8)
        }
    }
}

fn is_disabled() -> bool {
    let value = std::env::var("PIPEWARD_DISABLE").unwrap_or_default();
    ["1", "true", "yes", "on"].contains(&value.trim().to_ascii_lowercase().as_str())
}

async fn relay(
    options: &Options,
    child: &ChildOptions,
    settings: Settings,
    command: &[OsString],
    stderr: &Stderr,
) -> io::Result<Status> {
    let signals = Signals::take_over()?;
    let hooks = options.on_event.clone().map(|command| Hooks::new(command, &signals));
    let hook = hooks.clone().map(|hooks| Box::new(move |event, is_last| hooks.send(event, is_last)) as Hook);
    let watch =
        Watch::new(&settings.name, options.journal.as_deref(), hook, options.share_stderr, stderr.clone());
    let relay = Relay::new(settings, watch, Instant::now())?;
    let driver = Rc::new(RefCell::new(start(relay, &child.launch(command), signals, stderr)?));
    driver.borrow_mut().relay.observer().started();
    if let Some(address) = options.metrics.clone() {
        let driver = driver.clone();
        tokio::task::spawn_local(observe::serve(address, move |path| driver.borrow_mut().page(path)));
    }
    let obituary = poll_fn(|cx| driver.borrow_mut().poll(cx)).await;
    // Before the sweep, which may take longer than the gateway waits.
    record_end(&mut driver.borrow_mut(), &obituary);
    sweep(&driver, options, child).await;
    let flushed = flush(&driver).await;
    if let Some(hooks) = hooks.filter(|_| std::process::id() == 1) {
        // The end of pid 1 is the end of all others.
        let mut finished = pin!(hooks.finished());
        attending(&driver, |cx, _| finished.as_mut().poll(cx)).await;
    }

    let driver = &mut *driver.borrow_mut();
    driver.stderr.drain(&mut driver.relay);
    driver.relay.observer().flush();
    stderr.own_up();
    match flushed {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            tracing::error!("output was lost: cannot write to stdout: {error}");
            Ok(Status::Code(OWN_FAILURE.into()))
        }
        _ => Ok(obituary.exit.status),
    }
}

fn start(relay: Relay<Watch>, launch: &Launch, signals: Signals, stderr: &Stderr) -> io::Result<Driver> {
    let (from_gateway, to_gateway) = (transport::stdin()?, transport::stdout()?);
    let spawned = launch.spawn(&signals);
    // They are the child's now. A copy held here would keep their other ends from seeing it close them.
    drop(sys::inherited_descriptors());

    let mut streams = Both([
        Stream { source: Some(from_gateway), sink: None },
        Stream { source: None, sink: Some(to_gateway) },
    ]);
    match spawned {
        Ok((child, pipes)) => {
            streams[Direction::ToChild].sink = Some(transport::pipe_sink(pipes.stdin)?);
            streams[Direction::ToGateway].source = Some(transport::pipe_source(pipes.stdout)?);
            let stderr = ChildStderr::new(Some(transport::pipe_source(pipes.stderr)?), stderr.clone());
            Ok(Driver::new(relay, streams, Some(child), stderr, signals))
        }
        Err(error) => {
            let mut driver =
                Driver::new(relay, streams, None, ChildStderr::new(None, stderr.clone()), signals);
            driver.child_ended(Ended::NotStarted(error), Instant::now());
            Ok(driver)
        }
    }
}

/// Ends what the child left behind.
async fn sweep(driver: &RefCell<Driver>, options: &Options, child_options: &ChildOptions) {
    let (child, spare) = {
        let Driver { child, relay, .. } = &mut *driver.borrow_mut();
        (
            child.take(),
            if relay.stopped_child() {
                Spare::Nothing
            } else {
                child_options.orphans.spare(relay.serves_gateway())
            },
        )
    };
    if let Some(child) = child {
        let mut swept = pin!(child.sweep(spare, options.grace));
        attending(driver, |cx, _| swept.as_mut().poll(cx)).await;
    }
}

/// Waits for output that a thread is still writing, but not for ever once pipeward is told to end.
async fn flush(driver: &RefCell<Driver>) -> io::Result<()> {
    let mut patience = None;
    attending(driver, |cx, driver| {
        if driver.relay.was_told_to_end()
            && patience
                .get_or_insert_with(|| Box::pin(tokio::time::sleep(READ_WAIT)))
                .as_mut()
                .poll(cx)
                .is_ready()
        {
            return Poll::Ready(Ok(()));
        }
        driver.streams[Direction::ToGateway]
            .sink
            .as_mut()
            .map_or(Poll::Ready(Ok(())), |sink| sink.poll_flushed(cx))
    })
    .await
}

/// Waits for `poll`, while signals are still taken and the helpers' stderr is still passed on.
async fn attending<T>(
    driver: &RefCell<Driver>,
    mut poll: impl FnMut(&mut Context<'_>, &mut Driver) -> Poll<T>,
) -> T {
    poll_fn(|cx| {
        let (driver, now) = (&mut *driver.borrow_mut(), Instant::now());
        driver.poll_signals(cx, now);
        driver.stderr.poll(cx, &mut driver.relay, now);
        poll(cx, driver)
    })
    .await
}

fn record_end(driver: &mut Driver, obituary: &Obituary) {
    driver.stderr.drain(&mut driver.relay);
    driver.relay.observer().finish();
    let failed = match obituary.failed {
        0 => String::new(),
        1 => "; 1 request failed".into(),
        count => format!("; {count} requests failed"),
    };
    if obituary.abnormal {
        tracing::error!("{}{failed}", obituary.message);
    } else {
        tracing::info!("{}", obituary.message);
    }
}
