//! sbx runs a coding agent in a microVM. `docs/architecture.md` is the map.
//!
//! Nothing here is a public interface: the command line and the HTTP API are.

mod api;
#[cfg(test)]
mod architecture;
mod audit;
mod challenge;
mod cli;
mod config;
mod confine;
mod credential;
mod error;
#[cfg(test)]
mod fixtures;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod guest;
mod hash;
mod home;
mod image;
mod kit;
mod mcp;
mod moment;
#[cfg(test)]
#[path = "../tests/sbx/ordinary_user.rs"]
mod ordinary_user;
mod package;
mod patterns;
mod policy;
mod progress;
mod project;
mod protocol;
mod proxy;
mod publish;
mod random;
mod registry;
mod reserve;
mod roots;
mod sandbox;
mod secret;
mod selftest;
mod size;
mod stored;
mod sync;
#[cfg(test)]
mod testing;
mod text;
mod vm;
mod workspace;

use confine::Role;

/// Runs this executable as what it was started as: a guest's init, a confined child, or the command line.
pub fn main() -> std::process::ExitCode {
    if std::process::id() == 1 && std::env::var_os(protocol::INIT_MARKER).is_some() {
        return guest::main();
    }
    // A child that was started through /proc/self/exe would be listed as "exe".
    let _ = rustix::thread::set_name(c"sbx");
    match Role::of_this_process() {
        Some(role @ Role::FileServer) => confine::enter(role, workspace::serve),
        Some(role @ Role::Monitor) => confine::enter(role, vm::kvm::run),
        Some(role @ Role::Qemu) => confine::enter(role, vm::qemu::run),
        None => cli::main(),
    }
}
