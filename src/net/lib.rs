//! Hosts, ports and URL paths as parsed types, the patterns that match them, the TLS roots, and sbx's own HTTP client.

pub mod address;
pub mod body;
pub mod ca_certs;
pub mod host;
mod host_network;
pub mod host_override;
pub mod http_client;
mod method;
pub mod path;
pub mod pattern;
pub mod port_mapping;
pub mod www_authenticate;

pub use address::{Reach, is_metadata};
pub use host::{Destination, Host};
pub use host_network::HostNetwork;
pub use host_override::HostOverride;
pub use method::Method;
pub use path::{PathGlob, RequestPath};
pub use pattern::Pattern;
pub use port_mapping::PortMapping;
