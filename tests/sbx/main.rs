//! Tests of the real binary. Most boot a real guest, under emulation; only remote services are mocked.

#![allow(clippy::disallowed_methods, reason = "tests read their own environment")]

#[path = "../support/mod.rs"]
mod support;

mod agents;
mod api;
mod audit;
mod bad_input;
mod base_image;
mod cache;
mod clone;
mod confinement;
mod default_name;
mod detached;
mod diagnostics;
mod disk_reserve;
mod dotfiles;
mod editors;
mod essentials;
mod exec;
mod github;
mod guard;
mod harness;
mod host_check;
mod host_settings;
mod kits;
mod lab;
mod lifecycle;
mod locks;
mod mcp;
mod menu;
mod model_server;
mod moved_folder;
mod network;
mod one_terminal;
mod organisation;
mod project;
mod recreate;
mod review;
mod secrets;
mod selftest;
mod snapshots;
mod subfolder;
mod tasks;
mod terminal;
mod tools;
mod trash;
mod triggers;
mod undo;
mod visibility;
mod workspace;

use support::*;
