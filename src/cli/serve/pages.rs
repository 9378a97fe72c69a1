//! The pages behind a server's `--metrics`.

use super::sessions::Server;
use crate::observe::{Page, Reading};
use crate::relay::State;

impl Server {
    pub fn page(&self, path: &str) -> Option<Page> {
        let state = self.state.borrow();
        let drivers = || state.sessions.values().map(|session| session.driver.borrow_mut());
        let readings =
            |with_usage| drivers().map(|mut driver| driver.reading(with_usage)).collect::<Vec<Reading>>();
        let sessions = format!("{} of {} sessions", state.sessions.len(), self.max_sessions);
        Some(match path {
            "/healthz" => {
                let stalled =
                    readings(false).into_iter().find(|reading| reading.snapshot.state == State::Stalled);
                let trouble = stalled
                    .map(|reading| reading.state())
                    .or(state.spawn_failed.then(|| "spawn_failed".into()));
                Page::verdict(trouble.is_none(), trouble.unwrap_or(sessions))
            }
            "/readyz" if state.draining => Page::verdict(false, "draining"),
            "/readyz" => Page::verdict(self.check_room().is_ok(), sessions),
            "/metrics" => self.hub.metrics(&readings(true)),
            "/status" => self.hub.server_status(
                state.draining,
                drivers().map(|mut driver| {
                    let reading = driver.reading(true);
                    driver.relay.observer().status(&reading)
                }),
            ),
            _ => return None,
        })
    }
}
