//! Reads the image mirror from the settings of the host's Docker Engine.

use super::clients::HostClients;
use super::read;
use url::Url;

impl HostClients<'_> {
    /// A rootless engine's, Docker Desktop's, or the system's.
    pub fn docker_mirror(&self) -> Option<Url> {
        let system = Some(self.root.join("etc/docker/daemon.json"));
        let files = [self.in_config("docker/daemon.json"), self.in_home(".docker/daemon.json"), system];
        files.into_iter().flatten().filter_map(read).find_map(|text| {
            let settings: serde_json::Value = serde_json::from_str(&text).ok()?;
            super::http_url(settings["registry-mirrors"][0].as_str()?)
        })
    }
}
