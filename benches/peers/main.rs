//! Measures sbx beside its peers, and prints the table of `docs/performance.md`. Arguments choose parts by name.

#![allow(clippy::disallowed_methods, reason = "tests read their own environment")]

mod commands;
mod echo;
mod fake_vm;
mod figures;
mod file_server;
mod first_run;
#[allow(dead_code)]
#[path = "../../src/workspace/fuse/wire.rs"]
mod fuse;
mod growth;
mod masks;
mod process;
mod project;
mod proxy;
mod qemu;
mod shares;
#[path = "../../tests/support/mod.rs"]
mod support;
mod tools;
mod vhost_frontend;
mod vmm;
mod web;
mod workspace;

use std::process::ExitCode;
use support::{nested_kvm, rig};

const PARTS: [(&str, fn()); 15] = [
    ("start", commands::start),
    ("project", project::measure),
    ("exec", commands::exec),
    ("idle", commands::idle),
    ("proxy", proxy::measure),
    ("file-server", file_server::measure),
    ("masks", masks::measure),
    ("searching", shares::searching),
    ("writing", shares::writing),
    ("transports", shares::transports),
    ("builds", workspace::builds),
    ("clone", workspace::clone),
    ("vmm", vmm::measure),
    ("growth", growth::measure),
    ("first-run", first_run::measure),
];

fn main() -> ExitCode {
    if fake_vm::is_placeholder() {
        return fake_vm::run_placeholder();
    }
    let wanted = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    if wanted == [vmm::INSIDE] {
        vmm::compare(" †");
        vmm::idle_memory();
        return figures::outcome();
    }
    if let Some(unknown) = wanted.iter().find(|word| PARTS.iter().all(|(name, _)| name != word)) {
        eprintln!("there is no part named {unknown}; these are the parts: {}", PARTS.map(|(name, _)| name).join(" "));
        return ExitCode::from(2);
    }
    process::prepare();
    figures::heading();
    for (name, part) in PARTS.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|word| word == name)) {
        eprintln!("measuring: {name}");
        // The run takes over an hour, so one part's failure is not to lose the others.
        if std::panic::catch_unwind(part).is_err() {
            figures::note_miss();
        }
    }
    figures::outcome()
}
