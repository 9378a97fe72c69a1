//! Stands in for `tls.rs` in a build without the feature `tls`.

use std::io;

use super::TlsFiles;
use super::socket::Io;

const ABSENT: &str = "wss:// needs TLS, and this pipeward was built without the feature `tls`";

pub enum Acceptor {}

impl Acceptor {
    pub fn new(_: &TlsFiles) -> Result<Self, String> {
        Err(ABSENT.into())
    }

    pub async fn accept(&self, _: Box<dyn Io>) -> io::Result<Box<dyn Io>> {
        match *self {}
    }
}

pub enum Connector {}

impl Connector {
    pub fn new(_: &TlsFiles) -> Result<Self, String> {
        Err(ABSENT.into())
    }

    pub async fn connect(&self, _host: &str, _: Box<dyn Io>) -> io::Result<Box<dyn Io>> {
        match *self {}
    }
}
