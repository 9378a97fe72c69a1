//! The pages behind a server's `--metrics`, and on its HTTP listener.

use std::rc::Rc;

use super::sessions::Server;
use crate::http::server::Site;
use crate::observe::{self, Page};
use crate::relay::State;

#[derive(Clone)]
pub struct Pages {
    pub servers: Vec<Rc<Server>>,
    /// One for each server, or none.
    pub sites: Vec<Rc<Site>>,
}

impl Pages {
    pub fn at(&self, path: &str) -> Option<Page> {
        let servers = || self.servers.iter();
        let is_draining = servers().any(|server| server.state.borrow().draining);
        let (open, most) = servers().fold((0, 0), |(open, most), server| {
            (open + server.state.borrow().sessions.len(), most + server.max_sessions)
        });
        let sessions = format!("{open} of {most} sessions");
        Some(match path {
            "/healthz" => {
                let trouble = servers().find_map(|server| {
                    let trouble = trouble_of(server)?;
                    Some(if self.servers.len() > 1 {
                        format!("{}: {trouble}", server.settings.name)
                    } else {
                        trouble
                    })
                });
                Page::verdict(trouble.is_none(), trouble.unwrap_or(sessions))
            }
            "/readyz" if is_draining => Page::verdict(false, "draining"),
            "/readyz" => {
                Page::verdict(open < most || self.sites.iter().any(|site| site.has_room()), sessions)
            }
            "/metrics" => {
                let samples = servers()
                    .map(|server| (server.settings.name.clone(), server.hub.samples(&server.readings(true))));
                observe::metrics_page(&samples.collect(), None)
            }
            "/status" => self
                .servers
                .first()?
                .hub
                .server_status(is_draining, servers().flat_map(|server| statuses_of(server))),
            _ => return None,
        })
    }
}

fn trouble_of(server: &Server) -> Option<String> {
    let readings = server.readings(false);
    let unhealthy =
        readings.iter().find(|reading| !reading.snapshot.healthy && reading.snapshot.state != State::Exited);
    let is_mended =
        |failed| readings.iter().any(|reading| reading.session > Some(failed) && reading.snapshot.ready);
    let failed_start = server.state.borrow().failed_start.filter(|&(session, _)| !is_mended(session));
    unhealthy.map(|reading| reading.state()).or(failed_start.map(|(_, how)| how.into()))
}

fn statuses_of(server: &Server) -> Vec<Page> {
    let status = |session: &super::sessions::Session| {
        let mut driver = session.driver.borrow_mut();
        let reading = driver.reading(true);
        driver.relay.observer().status(&reading)
    };
    server.state.borrow().sessions.values().map(status).collect()
}
