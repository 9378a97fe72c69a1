//! Servers, their clients, and a network between them that can fail.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use super::{Run, Setup, WATCHED, invocation, wait_for};

pub const SOCKETS: [&str; 3] = ["unix:sock", "tcp://127.0.0.1:0", "ws://127.0.0.1:0"];

/// `pipeward serve --listen URL OPTIONS -- sh -c SCRIPT`, watched.
pub fn server(url: &str, options: &str, script: &str) -> Setup {
    eprintln!("on {url} with {options}");
    invocation(&format!("serve --listen {url} {WATCHED} {options}")).script(script)
}

impl Run {
    /// Where a server listens, once it does.
    pub fn url(&self) -> String {
        let url = wait_for("the server", || {
            Some(self.file("stderr").split_once("listening on ")?.1.split_once('\n')?.0.to_owned())
        });
        url.replace("unix:", &format!("unix:{}/", self.dir.path().display()))
    }

    pub fn client(&self, options: &str) -> Run {
        invocation(&format!("connect {options} {}", self.url())).start()
    }

    pub fn tcp(&self) -> TcpStream {
        let stream = TcpStream::connect(host_of(&self.url())).unwrap();
        stream.set_read_timeout(Some(super::PATIENCE)).unwrap();
        stream
    }

    pub fn sessions(&self) -> usize {
        self.status()["sessions"].as_array().unwrap().len()
    }
}

fn host_of(url: &str) -> String {
    url.split('/').nth(2).unwrap().to_owned()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Weather {
    Fair,
    /// Each connection is cut after a seeded number of bytes, this many at most, in one direction.
    Cutting(u64),
    /// Connections are cut, and new ones too.
    Down,
    /// Connections stay open, and nothing more ever crosses them.
    Black,
}

/// A relay in front of a server.
pub struct Network {
    pub url: String,
    state: Arc<Mutex<(Weather, Vec<TcpStream>)>>,
}

impl Network {
    pub fn to(server: &Run, weather: Weather) -> Self {
        let (listener, host) = (TcpListener::bind("127.0.0.1:0").unwrap(), host_of(&server.url()));
        let url = server.url().replace(&host, &listener.local_addr().unwrap().to_string());
        let state = Arc::new(Mutex::new((weather, Vec::new())));
        let network = Self { url, state: state.clone() };
        std::thread::spawn(move || {
            let mut dice = 2026_u64;
            for client in listener.incoming().flatten() {
                let (weather, open) = &mut *state.lock().unwrap();
                let Some(Ok(server)) = (*weather != Weather::Down).then(|| TcpStream::connect(&host)) else {
                    continue;
                };
                for (from, to) in [(&client, &server), (&server, &client)] {
                    dice = dice.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                    // The first connection is not retried, so its handshake has to pass.
                    let budget =
                        if let Weather::Cutting(most) = *weather { (dice >> 33) % most } else { u64::MAX };
                    let budget = budget.max(if open.len() < 2 { 1000 } else { 0 });
                    let (from, to, state) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), state.clone());
                    open.push(from.try_clone().unwrap());
                    std::thread::spawn(move || {
                        pump(from, to, budget, || state.lock().unwrap().0 == Weather::Black)
                    });
                }
            }
        });
        network
    }

    pub fn turn(&self, weather: Weather) {
        let (current, open) = &mut *self.state.lock().unwrap();
        *current = weather;
        if weather == Weather::Down {
            open.iter().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
        }
    }

    pub fn client(&self, options: &str) -> Run {
        invocation(&format!("connect --link {WATCHED} {options} {}", self.url)).start()
    }
}

fn pump(from: TcpStream, mut to: TcpStream, budget: u64, is_black: impl Fn() -> bool) {
    let (mut buffer, mut limited) = ([0; 16 << 10], (&from).take(budget));
    to.set_nodelay(true).unwrap();
    loop {
        let count = limited.read(&mut buffer).unwrap_or(0);
        if is_black() {
            return;
        }
        if count == 0 || to.write_all(&buffer[..count]).is_err() {
            return [&from, &to].iter().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
        }
    }
}
