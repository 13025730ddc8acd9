//! The protocol between host and guest. The host trusts nothing that it receives.

pub mod channel;
mod command_report;
pub mod frame;
pub mod lock_table;
mod message;
pub mod relay;
pub mod resync;
pub mod self_check;
pub mod shares;

pub use command_report::{CommandReport, RanCommand, is_shell, shell_script};
pub use message::*;

/// An environment variable on the kernel's command line, by which init knows that it is in a guest.
pub const INIT_MARKER: &str = "SBX_GUEST";
/// Another. With it, init also logs details.
pub const INIT_VERBOSE: &str = "SBX_VERBOSE";
/// Another. With it, init relays FUSE messages over [`RELAY_PORT`], and the guest has no virtio-fs device.
pub const INIT_RELAY: &str = "SBX_RELAY";
/// The name of the virtio-console port that carries the channel.
pub const PORT_NAME: &str = "sbx";
/// On this one, any byte from the file server means that the guest has something stale in its cache.
pub const DOORBELL_PORT: &str = "sbx-doorbell";
pub const RELAY_PORT: &str = "sbx-files";
/// The tag of the one virtio-fs device. Its root holds each share under its number.
pub const SHARES_TAG: &str = "shares";
/// Where the initramfs keeps the kernel modules of stage one, named in load order.
pub const MODULES_FOLDER: &str = "modules";

/// In a guest that was made of an OCI image: the programs and modules that sbx brought along.
pub const TOOLS: &str = "/.sbx";

/// The guest's ordinary user.
pub const AGENT_USER: &str = "agent";
pub const AGENT_ID: u32 = 1000;
pub const AGENT_HOME: &str = "/home/agent";
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The mode by which the guest knows the stub of a guest-only folder. A `mkdir` with this mode asks for one.
pub const STUB_MODE: u32 = 0o1555;

/// The guest's own address, where its DNS stub listens.
pub const GUEST_ADDRESS: std::net::Ipv4Addr = std::net::Ipv4Addr::new(198, 18, 0, 1);
/// The bundle of every CA certificate that the guest trusts.
pub const ALL_ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Those of them that sbx added.
pub const ADDED_ROOTS: &str = "/usr/local/share/ca-certificates/sbx.crt";
/// A JSON object of environment variables that every command starts with. Init replaces locales that the guest lacks.
pub const USER_ENV: &str = "/etc/sbx/environment.json";
/// Where Docker's kits export their environment variables. A command reads it if `BASH_ENV` names it.
pub const PERSISTENT_ENV: &str = "/etc/sandbox-persistent.sh";
/// Init always listens here. The host decides whether an SSH agent is behind it.
pub const SSH_AGENT_SOCKET: &str = "/run/sbx-ssh-agent.sock";
