//! sbx runs a coding agent in a microVM. `docs/architecture.md` is the map.
//!
//! No crate here is a public interface: the command line and the HTTP API are.

use sbx_host::confine::Role;

/// Runs this executable as what it was started as: a confined child, or the command line.
fn main() -> std::process::ExitCode {
    // A confined child is not started by this executable's name, and would be listed under another.
    sbx_host::process::init(c"sbx");
    match Role::of_this_process() {
        Some(Role::FileServer) => sbx_workspace::main(sbx_cli::init_confined),
        #[cfg(target_os = "linux")]
        Some(Role::Vmm) => sbx_vmm::kvm::main(sbx_cli::init_confined),
        Some(Role::Qemu) => sbx_vmm::qemu::main(sbx_cli::init_confined),
        // No process has this role there.
        #[cfg(target_os = "macos")]
        Some(Role::Vmm) => sbx_cli::main(),
        None => sbx_cli::main(),
    }
}
