//! Tests that take minutes each under emulation, such as those that install a whole agent or toolchain in a guest.

#![allow(clippy::disallowed_methods, reason = "tests read their own environment")]

#[path = "../support/mod.rs"]
mod support;

mod agents;
mod api;
mod base_image;
mod clone;
mod corporate_proxy;
mod crashes;
mod databases;
mod devcontainer;
mod dockerfiles;
mod editors;
mod examples;
mod hosts;
mod images;
mod kits;
mod lifecycle;
mod logins;
mod model_server;
mod network;
mod one_terminal;
mod packages;
mod prebuilt;
mod recording;
mod registry_images;
mod service_data;
mod soak;
mod templates;
mod toolchains;
mod tools;
mod untrusted;
mod vmm;
mod workspace;

use support::*;
