//! The groups of hosts in `policies/groups.toml`, such as `@github`.

use crate::{Condition, Follows};
use sbx_net::{Method, PathGlob, Pattern};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::sync::LazyLock;

/// One part of a group.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Member {
    pub network: Vec<Pattern>,
    pub methods: Vec<Method>,
    #[serde(default)]
    pub paths: Vec<PathGlob>,
    pub body: Option<Condition>,
    pub follows: Option<Follows>,
}

static GROUPS: LazyLock<BTreeMap<String, Vec<Member>>> =
    LazyLock::new(|| toml::from_str(include_str!("groups.toml")).expect("it is tested"));

pub fn names() -> impl Iterator<Item = &'static str> {
    GROUPS.keys().map(String::as_str)
}

pub fn members(group: &str) -> &'static [Member] {
    GROUPS.get(group).map_or(&[], Vec::as_slice)
}
