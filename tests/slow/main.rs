//! Tests that take minutes each under emulation, such as those that install a whole agent or toolchain in a guest.

#[path = "../support/mod.rs"]
mod support;

mod agents;
mod api;
mod databases;
mod examples;
mod hosts;
mod images;
mod lifecycle;
mod packages;
mod soak;
mod toolchains;
mod vmm;
mod workspace;

use support::*;
