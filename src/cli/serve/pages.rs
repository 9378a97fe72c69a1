//! The pages behind a server's `--metrics`.

use super::sessions::Server;
use crate::observe::{Page, Reading};
use crate::relay::State;

impl Server {
    pub fn readings(&self, with_usage: bool) -> Vec<Reading> {
        self.state
            .borrow()
            .sessions
            .values()
            .map(|session| session.driver.borrow_mut().reading(with_usage))
            .collect()
    }

    pub fn page(&self, path: &str) -> Option<Page> {
        let state = self.state.borrow();

        let sessions = format!("{} of {} sessions", state.sessions.len(), self.max_sessions);
        Some(match path {
            "/healthz" => {
                let stalled = self
                    .readings(false)
                    .into_iter()
                    .find(|reading| !reading.snapshot.healthy && reading.snapshot.state != State::Exited);
                let trouble = stalled
                    .map(|reading| reading.state())
                    .or(state.spawn_failed.then(|| "spawn_failed".into()));
                Page::verdict(trouble.is_none(), trouble.unwrap_or(sessions))
            }
            "/readyz" if state.draining => Page::verdict(false, "draining"),
            "/readyz" => Page::verdict(self.check_room().is_ok(), sessions),
            "/metrics" => self.hub.metrics(&self.readings(true)),
            "/status" => self.hub.server_status(
                state.draining,
                state.sessions.values().map(|session| {
                    let mut driver = session.driver.borrow_mut();
                    let reading = driver.reading(true);
                    driver.relay.observer().status(&reading)
                }),
            ),
            _ => return None,
        })
    }
}
