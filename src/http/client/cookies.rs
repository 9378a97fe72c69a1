//! The cookies of one origin, for load balancers that pin a session with one.

use hyper::HeaderMap;
use hyper::header::{COOKIE, HeaderValue, SET_COOKIE};

const MAX_COOKIES: usize = 32;
const MAX_COOKIE: usize = 4 << 10;

/// Names and values, oldest first. There is one endpoint, so paths and domains have nothing to tell apart.
#[derive(Default)]
pub struct Jar(Vec<(String, String)>);

impl Jar {
    pub fn take_from(&mut self, response: &HeaderMap) {
        for line in response.get_all(SET_COOKIE).iter().filter_map(|value| value.to_str().ok()) {
            let mut pairs =
                line.split(';').map(|pair| pair.split_once('=').map(|(a, b)| (a.trim(), b.trim())));
            let Some((name, value)) = pairs.next().flatten() else { continue };
            let is_removal = pairs.flatten().any(|(key, value)| {
                key.eq_ignore_ascii_case("max-age") && value.parse::<i64>().is_ok_and(|age| age <= 0)
            });
            self.0.retain(|(kept, _)| kept != name);
            if !is_removal && !value.is_empty() && name.len() + value.len() <= MAX_COOKIE {
                self.0.push((name.into(), value.into()));
            }
            if self.0.len() > MAX_COOKIES {
                self.0.remove(0);
            }
        }
    }

    /// They go behind the user's own, since a request may have only one such header.
    pub fn add_to(&self, request: &mut HeaderMap) {
        if self.0.is_empty() {
            return;
        }
        let own = request.get_all(COOKIE).iter().map(|value| value.as_bytes().to_vec());
        let all: Vec<Vec<u8>> =
            own.chain(self.0.iter().map(|(name, value)| format!("{name}={value}").into_bytes())).collect();
        if let Ok(value) = HeaderValue::from_bytes(&all.join(&b"; "[..])) {
            request.insert(COOKIE, value);
        }
    }
}
