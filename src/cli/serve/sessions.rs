//! Giving a connection a session, or the one that it had, and seeing that through.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Waker;
use std::time::Instant;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use tokio_util::task::TaskTracker;

use crate::cli::turn_away;
use crate::driver::{self, Driver, Gateway, Recipe, Upstream};
use crate::link::{self, Fault, Link, Pass, code};
use crate::observe::{Hub, log};
use crate::relay::{ExitCause, Settings};
use crate::transport::{Accepted, Door, Guest, LinkEnd, Refusal};

pub struct Server {
    pub door: Door,
    pub settings: Settings,
    pub link: Option<link::Settings>,
    pub recipe: Recipe,
    pub max_sessions: usize,
    pub hub: Rc<Hub>,
    pub state: RefCell<State>,
    pub tasks: TaskTracker,
}

#[derive(Default)]
pub struct State {
    pub sessions: BTreeMap<u64, Session>,
    last_number: u64,
    pub draining: bool,
    /// The last child to end had never started.
    pub spawn_failed: bool,
}

pub struct Session {
    pub driver: Rc<RefCell<Driver>>,
    /// With the name under which it can be resumed.
    link: Option<(String, LinkEnd)>,
    waker: Rc<RefCell<Waker>>,
}

/// What a guest has been found entitled to.
enum Grant {
    Plain,
    NewLink(Box<Link>, String),
    Resumed(LinkEnd),
}

impl Server {
    pub async fn admit(self: Rc<Self>, accepted: Accepted) {
        let peer = accepted.peer.clone();
        // A link may have come to resume, which takes no room.
        let has_room = || if self.link.is_some() { Ok(()) } else { self.check_room() };
        let mut guest = match self.door.open(accepted, has_room).await {
            Ok(guest) => guest,
            Err(refusal) => {
                self.note(&refusal, &peer);
                return refusal.close().await;
            }
        };
        match self.judge(&mut guest).await {
            Ok(Grant::Plain) => self.begin(Gateway::Socket(guest.connection), None, &peer),
            Ok(Grant::NewLink(link, name)) => {
                let end = LinkEnd::new(*link, guest.connection, None);
                self.begin(Gateway::Link(end.clone()), Some((name, end)), &peer)
            }
            Ok(Grant::Resumed(end)) => end.attach(guest.connection),
            Err(fault) => {
                self.note(&fault.clone().into(), &peer);
                turn_away(guest, &fault, &self.settings.name).await;
            }
        }
    }

    async fn judge(&self, guest: &mut Guest) -> Result<Grant, Fault> {
        self.door.check_token(guest).await?;
        let Some(settings) = self.link else { return self.check_room().map(|()| Grant::Plain) };
        let (hello, now) = (guest.hello().await?, Instant::now());
        let known = hello.session.as_ref().and_then(|wanted| {
            let state = self.state.borrow();
            state
                .sessions
                .values()
                .flat_map(|session| &session.link)
                .find(|(name, _)| name == wanted)
                .map(|(_, end)| end.clone())
        });
        if let Some(end) = known {
            let outcome = end.link().resume(&hello, now);
            return outcome.map(|()| Grant::Resumed(end));
        }
        let pass = Pass { session: random::<9>()?, token: random::<24>()? };
        let link = Link::to_gateway(settings, &hello, Some(pass.clone()), now)?;
        self.check_room().map(|()| Grant::NewLink(Box::new(link), pass.session))
    }

    pub fn check_room(&self) -> Result<(), Fault> {
        if self.state.borrow().sessions.len() < self.max_sessions {
            return Ok(());
        }
        Err(Fault::new(
            code::OVERLOADED,
            format!("the server has no room for more than {} sessions (--max-sessions)", self.max_sessions),
        ))
    }

    /// Warns of the first ten of each cause, and then ever more rarely.
    fn note(&self, refusal: &Refusal, peer: &str) {
        let count = self.hub.refused(refusal.cause.as_str());
        if count <= 10 || count.is_power_of_two() {
            tracing::warn!("refused a connection from {peer}: {}", refusal.message);
        }
    }

    fn begin(self: &Rc<Self>, gateway: Gateway, link: Option<(String, LinkEnd)>, peer: &str) {
        let number = self.state.borrow().last_number + 1;
        let ends = (gateway, Upstream::Child(self.recipe.clone()));
        let driver = match Driver::start(self.settings.clone(), &self.hub, Some(number), None, ends) {
            Ok(driver) => Rc::new(RefCell::new(driver)),
            Err(error) => {
                return tracing::warn!("dropped a connection from {peer}: cannot set up the relay: {error}");
            }
        };
        tracing::info!("session {number}: opened by {peer}");
        let waker = Rc::new(RefCell::new(Waker::noop().clone()));
        let mut state = self.state.borrow_mut();
        state.last_number = number;
        state.sessions.insert(number, Session { driver: driver.clone(), link, waker: waker.clone() });
        self.tasks.spawn_local(log::in_session(number, self.clone().see_through(number, driver, waker)));
    }

    async fn see_through(
        self: Rc<Self>,
        number: u64,
        driver: Rc<RefCell<Driver>>,
        waker: Rc<RefCell<Waker>>,
    ) {
        let mut life = pin!(driver::see_through(&driver));
        let (obituary, _) = poll_fn(|cx| {
            waker.borrow_mut().clone_from(cx.waker());
            life.as_mut().poll(cx)
        })
        .await;
        let mut state = self.state.borrow_mut();
        state.sessions.remove(&number);
        self.hub.change();
        state.spawn_failed = obituary.cause == ExitCause::SpawnFailed;
    }

    pub fn drain(&self, deadline: Instant) {
        let mut state = self.state.borrow_mut();
        state.draining = true;
        tracing::info!("shutting down, with {} sessions open", state.sessions.len());
        for session in state.sessions.values() {
            session.driver.borrow_mut().relay.drain(deadline);
            if let Some((_, end)) = &session.link {
                end.link().forbid_resume();
            }
            session.waker.borrow().wake_by_ref();
        }
    }

    pub fn warn_of_unfinished(&self) {
        let count = self.state.borrow().sessions.len();
        if count > 0 {
            tracing::warn!("left {count} sessions before their gateways had read everything");
        }
    }
}

fn random<const BYTES: usize>() -> Result<String, Fault> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| {
        Fault::new(code::OVERLOADED, format!("the server has no random numbers: {error}"))
    })?;
    Ok(URL_SAFE_NO_PAD.encode(bytes))
}
