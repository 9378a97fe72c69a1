//! Where requests go, and the references by which a server names another place.

use std::fmt;

use crate::transport::{Address, Endpoint};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub endpoint: Endpoint,
    pub secure: bool,
}

/// It cannot be printed, since its path and query may hold a secret.
#[derive(Clone, PartialEq, Eq)]
pub struct Url {
    pub origin: Origin,
    pub target: String,
}

impl Origin {
    pub fn scheme(&self) -> &'static str {
        if self.secure { "https" } else { "http" }
    }

    /// The value of `Host`. Some servers compare it as text, and expect no usual port.
    pub fn authority(&self) -> String {
        let usual = if self.secure { 443 } else { 80 };
        if self.endpoint.port == usual { self.endpoint.host.clone() } else { self.endpoint.to_string() }
    }

    pub fn is_loopback(&self) -> bool {
        let host = self.endpoint.bare_host();
        host == "localhost"
            || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}://{}", self.scheme(), self.endpoint)
    }
}

impl Url {
    pub fn of(address: &Address) -> Option<Self> {
        let Address::Http { endpoint, secure, target } = address else { return None };
        let endpoint = Endpoint { host: endpoint.host.to_ascii_lowercase(), port: endpoint.port };
        Some(Self { origin: Origin { endpoint, secure: *secure }, target: target.clone() })
    }

    /// Resolves a reference, as in section 5.2 of RFC 3986.
    pub fn join(&self, reference: &str) -> Option<Self> {
        let reference = reference.trim().split('#').next()?;
        let (path, query) = reference.split_at(reference.find('?').unwrap_or(reference.len()));
        let base = self.target.split('?').next()?;
        let whole = match path {
            _ if reference.is_empty() => return Some(self.clone()),
            _ if path.starts_with("//") => format!("{}:{reference}", self.origin.scheme()),
            _ if path.split('/').next()?.contains(':') => reference.into(),
            "" => format!("{}{base}{query}", self.origin),
            _ if path.starts_with('/') => format!("{}{}{query}", self.origin, without_dots(path)),
            _ => {
                let folder = &base[..=base.rfind('/')?];
                format!("{}{}{query}", self.origin, without_dots(&format!("{folder}{path}")))
            }
        };
        Self::of(&whole.parse().ok()?)
    }
}

fn without_dots(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    if path.ends_with("/.") || path.ends_with("/..") {
        kept.push("");
    }
    format!("/{}", kept.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_resolve_as_in_a_browser() {
        let base = Url::of(&"https://A.example/b/c/sse?k=1".parse().unwrap()).unwrap();
        for (reference, expected) in [
            ("/m?s=a:b/../c", Some("https://a.example:443/m?s=a:b/../c")),
            ("m/", Some("https://a.example:443/b/c/m/")),
            ("../../../m#x", Some("https://a.example:443/m")),
            ("?s=2", Some("https://a.example:443/b/c/sse?s=2")),
            ("//b.example/m", Some("https://b.example:443/m")),
            ("HTTP://a.example:8/m", Some("http://a.example:8/m")),
            ("https://a.example@b.example/", None),
            ("unix:/run/a.sock", None),
        ] {
            let joined = base.join(reference).map(|url| format!("{}{}", url.origin, url.target));
            assert_eq!(joined.as_deref(), expected, "{reference}");
        }
    }
}
