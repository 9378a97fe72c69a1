//! Generators and helpers for tests of this module and of those above it.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value as Json, json};

use super::{Field, Fields, Path};

pub const PATHS: &[Path] =
    &[&["params", "name"], &["params", "_meta", "token"], &["params", "list", "[]", "id"]];
pub const NAME: Field = Field::listed(0);
pub const TOKEN: Field = Field::listed(1);
pub const LISTED_ID: Field = Field::listed(2);
pub static FIELDS: LazyLock<Fields> = LazyLock::new(|| Fields::new(PATHS));

/// A fixed seed, so that a failure repeats. `PROPTEST_CASES` asks for a longer run.
pub fn seeded(cases: u32) -> Config {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |text| text.parse().unwrap());
    Config { cases, rng_seed: RngSeed::Fixed(2026), failure_persistence: None, ..Config::default() }
}

fn key() -> impl Strategy<Value = String> {
    let watched = ["jsonrpc", "id", "method", "result", "error", "params", "name", "_meta", "token"];
    prop_oneof![4 => proptest::sample::select(watched.to_vec()).prop_map(String::from), 1 => text()]
}

fn text() -> impl Strategy<Value = String> {
    let awkward =
        proptest::sample::select(vec!['"', '\\', '\n', '{', '}', '[', ':', 'i', 'd', 'é', '\u{2028}', '🦀']);
    proptest::collection::vec(awkward, 0..40).prop_map(String::from_iter)
}

fn value() -> impl Strategy<Value = Json> {
    let scalar = prop_oneof![
        Just(Json::Null),
        any::<bool>().prop_map(Json::from),
        any::<i64>().prop_map(Json::from),
        any::<f32>().prop_map(|float| json!(float)),
        text().prop_map(Json::from),
    ];
    scalar.prop_recursive(4, 24, 5, |inner| {
        prop_oneof![1 => proptest::collection::vec(inner.clone(), 0..4).prop_map(Json::from), 3 => object_of(inner)]
    })
}

fn object_of(values: impl Strategy<Value = Json>) -> impl Strategy<Value = Json> {
    proptest::collection::vec((key(), values), 0..6).prop_map(Json::from_iter)
}

/// An object or an array, rich in watched keys at every depth.
pub fn document() -> impl Strategy<Value = Json> {
    let batch =
        proptest::collection::vec(prop_oneof![object_of(value()), value()], 0..4).prop_map(Json::from);
    prop_oneof![3 => object_of(value()), 1 => batch]
}

/// The sizes of successive reads, to be used in a cycle.
pub fn read_sizes() -> impl Strategy<Value = Vec<usize>> {
    proptest::collection::vec(prop_oneof![1..4usize, 1..200usize], 1..8)
}

pub fn split<'a>(mut bytes: &'a [u8], sizes: &[usize]) -> Vec<&'a [u8]> {
    let mut sizes = sizes.iter().cycle();
    std::iter::from_fn(|| {
        let size = bytes.len().min(*sizes.next()?);
        bytes.split_off(..size).filter(|piece| !piece.is_empty())
    })
    .collect()
}
