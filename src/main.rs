//! sbx runs a coding agent in a microVM. `docs/architecture.md` is the map.
//!
//! No crate here is a public interface: the command line and the HTTP API are.

use sbx_host::confine::{self, Role};

/// Runs this executable as what it was started as: a guest's init, a confined child, or the command line.
fn main() -> std::process::ExitCode {
    if std::process::id() == 1 && std::env::var_os(sbx_protocol::INIT_MARKER).is_some() {
        return sbx_init::main();
    }
    // A child that was started through /proc/self/exe would be listed as "exe".
    let _ = rustix::thread::set_name(c"sbx");
    match Role::of_this_process() {
        Some(role @ Role::FileServer) => confine::enter(role, sbx_cli::init_confined, sbx_workspace::serve),
        Some(role @ Role::Monitor) => confine::enter(role, sbx_cli::init_confined, sbx_vmm::kvm::run),
        Some(role @ Role::Qemu) => confine::enter(role, sbx_cli::init_confined, sbx_vmm::qemu::run),
        None => sbx_cli::main(),
    }
}
