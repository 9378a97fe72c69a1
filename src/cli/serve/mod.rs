//! `pipeward serve`: a relay and a child for each session that comes to a socket.

mod pages;
mod sessions;

use std::collections::VecDeque;
use std::ffi::OsString;
use std::future::poll_fn;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use self::sessions::Server;
use super::stage::{Stage, perform, unless_signalled};
use crate::config::{ChildOptions, LinkOptions, Options, ServeOptions};
use crate::driver::Recipe;
use crate::observe;
use crate::process::Signals;
use crate::relay::{READ_WAIT, Settings};
use crate::sys::Status;
use crate::transport::{Door, Listener};

/// With the steps of stopping a child, this fits in the 30 s that Kubernetes gives a pod.
const DRAIN_TIME: Duration = Duration::from_secs(20);
/// Beyond `--max-sessions`, how many connections may be in their handshake. A further one closes the oldest,
/// so silent ones cannot lock a client out.
const SPARE_HANDSHAKES: usize = 128;
/// How long to wait after `accept` fails, as it does while descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How long events that wait for the hook may hold up the exit.
const HOOK_WAIT: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
pub struct Serve {
    /// The program to start for each session, and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    server: ServeOptions,
    #[command(flatten)]
    link: LinkOptions,
    #[command(flatten)]
    pub(super) options: Options,
    #[command(flatten)]
    child: ChildOptions,
}

impl Serve {
    pub fn check(&self) -> Result<(), String> {
        let address = Some(&self.server.listen);
        self.child.check(&self.options)?;
        self.server.check()?;
        self.link.check(address, self.options.framing, "--framing")
    }

    pub fn main(&self) -> ExitCode {
        let settings = Settings {
            eof_is_goodbye: !self.link.link,
            answers_show_stderr: self.options.share_stderr,
            ..self.child.relay_settings(&self.options, &self.command)
        };
        perform(&self.options, &settings.name.clone(), false, async |stage, signals| {
            self.serve(settings, stage, signals).await
        })
    }

    async fn serve(&self, settings: Settings, stage: &Stage, signals: Signals) -> Result<Status, String> {
        let Self { command, server: own, link, options, child } = self;
        let mut signals = signals.for_many_children();
        let token = own.security.token()?;
        let may_be_public = token.is_some() || own.no_auth;
        let door =
            Door::new(&own.listen, &own.security.tls(), token, &own.allow_origin, link.handshake_timeout)?;
        let (listener, address) = Listener::bind(&own.listen, may_be_public).await?;
        let server = Rc::new(Server {
            door,
            settings,
            link: link.settings(options),
            recipe: Recipe {
                launch: child.launch(command, options),
                spawner: signals.spawner(),
                sweep: child.sweep(options.grace),
            },
            max_sessions: own.max_sessions as usize,
            hub: stage.hub.clone(),
            state: Default::default(),
            tasks: Default::default(),
        });
        let watched = server.clone();
        stage.register(move |with_usage| watched.readings(with_usage));
        if let Some(address) = options.metrics.clone() {
            let server = server.clone();
            tokio::task::spawn_local(observe::serve(address, move |path| server.page(path)));
        }
        tracing::info!("listening on {address}{}", address.path());
        let _ = unless_signalled(&mut signals, accept_all(listener, &server)).await;

        self.drain(&server, &mut signals).await;
        if let Some(hooks) =
            stage.hooks.as_ref().filter(|hooks| hooks.has_backlog() || std::process::id() == 1)
        {
            let _ = unless_signalled(&mut signals, timeout(HOOK_WAIT, hooks.finished())).await;
        }
        Ok(Status::Code(0))
    }

    /// Lets open work finish. A second signal stops the children at once, and a third leaves them to their guardians.
    async fn drain(&self, server: &Server, signals: &mut Signals) {
        server.tasks.close();
        for patience in [self.options.drain_timeout.0.unwrap_or(DRAIN_TIME), Duration::ZERO] {
            server.drain(Instant::now() + patience);
            let at_most = patience + 3 * self.options.grace + READ_WAIT;
            match unless_signalled(signals, timeout(at_most, server.tasks.wait())).await {
                Ok(Ok(())) => return,
                Ok(Err(_)) => break,
                Err(_) => {}
            }
        }
        server.warn_of_unfinished();
    }
}

async fn accept_all(listener: Listener, server: &Rc<Server>) {
    let mut handshakes: VecDeque<AbortOnDropHandle<()>> = VecDeque::new();
    let mut is_failing = false;
    loop {
        let accepted = poll_fn(|cx| listener.poll_accept(cx)).await;
        handshakes.retain(|handshake| !handshake.is_finished());
        if accepted.is_err() || handshakes.len() >= server.max_sessions + SPARE_HANDSHAKES {
            handshakes.pop_front();
        }
        let was_failing = std::mem::replace(&mut is_failing, accepted.is_err());
        match accepted {
            Ok(accepted) => {
                handshakes.push_back(AbortOnDropHandle::new(tokio::task::spawn_local(
                    server.clone().admit(accepted),
                )));
                // A flood of connections gets one turn at a time, like everything else on this thread.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                if !was_failing {
                    tracing::warn!("cannot accept connections for now: {error}");
                }
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
