//! Authorization requests to an organisation's policy, in the terms of its schema.

use std::net::SocketAddr;

use serde::Serialize;
use serde_json::{Value, json};

use sbx_net::Destination;
use sbx_packages::Package;

pub struct OrgRequest {
    pub(super) action: &'static str,
    pub(super) kind: &'static str,
    pub(super) attributes: Value,
    /// For a refusal.
    pub words: String,
}

/// The schema's `Sandbox`.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxAttributes {
    pub agent: String,
    pub clone: bool,
    pub untrusted: bool,
    pub guard: bool,
    pub unmasked: bool,
    pub ssh_agent: bool,
    pub auth: String,
    pub backend: &'static str,
    pub cpus: u32,
    pub memory_mi_b: i64,
    pub disk_mi_b: i64,
    pub timeout_seconds: i64,
    pub max_write_mi_b: i64,
    pub max_upload_mi_b: i64,
}

fn address(address: SocketAddr) -> Value {
    let ip = match sbx_net::address::unwrapped(address.ip()) {
        // Cedar does not read an IPv6 address that is written with dots.
        std::net::IpAddr::V6(wide) => wide.segments().map(|segment| format!("{segment:x}")).join(":"),
        narrow => narrow.to_string(),
    };
    json!({ "ip": { "__extn": { "fn": "ip", "arg": ip } }, "port": address.port() })
}

impl OrgRequest {
    fn new(action: &'static str, kind: &'static str, attributes: Value, words: String) -> Self {
        Self { action, kind, attributes, words }
    }

    pub fn start(sandbox: &SandboxAttributes) -> Self {
        Self::new("start", "Sandbox", json!(sandbox), "start such a sandbox".into())
    }

    pub fn connect(to: &Destination) -> Self {
        Self::new("connect", "Host", json!({ "name": to.host.bare(), "port": to.port }), format!("connect to {to}"))
    }

    pub fn dial(to: SocketAddr) -> Self {
        Self::new("dial", "Address", address(to), format!("dial {to}"))
    }

    pub fn publish(on: SocketAddr) -> Self {
        Self::new("publish", "Address", address(on), format!("publish a port on {}", on.ip()))
    }

    pub fn mount(path: &str, is_read_only: bool) -> Self {
        Self::new("mount", "Folder", json!({ "path": path, "readOnly": is_read_only }), format!("share {path}"))
    }

    pub fn kit(name: &str, source: &str, is_built_in: bool) -> Self {
        let attributes = json!({ "name": name, "source": source, "builtIn": is_built_in });
        Self::new("useKit", "Kit", attributes, format!("use the kit {source}"))
    }

    pub fn image(source: &str) -> Self {
        Self::new("useImage", "Image", json!({ "source": source }), format!("use the image {source}"))
    }

    pub fn server(name: &str, place: &str, target: &str) -> Self {
        let attributes = json!({ "name": name, "place": place, "target": target });
        Self::new("useMcpServer", "McpServer", attributes, format!("use the MCP server {name}"))
    }

    pub fn tool(name: &str, server: &str, target: &str) -> Self {
        let attributes = json!({ "name": name.to_lowercase(), "server": server, "target": target });
        Self::new("callTool", "Tool", attributes, format!("call the tool {name}"))
    }

    pub fn install(package: &Package) -> Self {
        let Package { name, version } = package;
        let attributes = json!({ "ecosystem": name.ecosystem, "name": name.key(), "version": version });
        Self::new("installPackage", "Package", attributes, format!("install {package}"))
    }
}
