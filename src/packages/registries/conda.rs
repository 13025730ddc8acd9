//! Reads the URL of the conda-forge channel from the host's conda and mamba settings.

use super::clients::HostClients;
use super::{http_url, read};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::PathBuf;
use url::Url;

const CHANNEL: &str = "conda-forge";

/// The keys of a `.condarc` that say where a channel is.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Condarc {
    /// Each mirror is the channel's own URL.
    mirrored_channels: Option<BTreeMap<String, Vec<String>>>,
    /// This and the alias are followed by the channel's name.
    custom_channels: Option<BTreeMap<String, String>>,
    channel_alias: Option<String>,
}

impl HostClients<'_> {
    pub fn conda_channel(&self) -> Option<Url> {
        let files = self.conda_files();
        let mirror = files.iter().find_map(|file| file.mirrored_channels.as_ref()?.get(CHANNEL)?.first().cloned());
        let custom = files.iter().find_map(|file| file.custom_channels.as_ref()?.get(CHANNEL).cloned());
        let alias = self.variable("MAMBA_CHANNEL_ALIAS").or(self.variable("CONDA_CHANNEL_ALIAS"));
        let alias = alias.or_else(|| files.iter().find_map(|file| file.channel_alias.clone()));
        let below_server = custom.or(alias).map(|server| format!("{}/{CHANNEL}", server.trim().trim_end_matches('/')));
        http_url(&self.expand(&mirror.or(below_server)?))
    }

    /// The strongest first.
    fn conda_files(&self) -> Vec<Condarc> {
        let named = |variable| self.variable(variable).map(PathBuf::from);
        let paths = [
            named("MAMBARC"),
            named("CONDARC"),
            named("CONDA_PREFIX").map(|prefix| prefix.join(".condarc")),
            self.in_home(".mambarc"),
            self.in_home(".condarc"),
            self.in_home(".conda/.condarc"),
            self.in_config("conda/.condarc"),
            self.in_config("conda/condarc"),
            named("MAMBA_ROOT_PREFIX").map(|prefix| prefix.join(".condarc")),
            Some(self.root.join("etc/conda/.condarc")),
            Some(self.root.join("etc/conda/condarc")),
        ];
        paths.into_iter().flatten().filter_map(|path| serde_saphyr::from_str(&read(path)?).ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_setting_names_the_channel() {
        let alias = "channel_alias: https://a.test/conda/\r\nchannels: [defaults]\r\n";
        let custom = format!("{alias}custom_channels:\n  other: https://o.test\n  conda-forge: https://c.test/cloud\n");
        let mirrored = format!("{custom}mirrored_channels:\n  conda-forge:\n    - https://u:${{WORD}}@m.test/forge\n");
        for (condarc, channel) in [
            (format!("\u{feff}{alias}"), Some("https://a.test/conda/conda-forge")),
            (custom, Some("https://c.test/cloud/conda-forge")),
            (mirrored, Some("https://u:p@m.test/forge")),
            ("channel_alias: file:///srv/conda".into(), None),
            ("custom_channels:\n".into(), None),
            ("channel_alias: [".into(), None),
        ] {
            let home = tempfile::tempdir().unwrap();
            std::fs::write(home.path().join(".condarc"), &condarc).unwrap();
            let variable = |name: &str| (name == "WORD").then(|| "p".to_owned());
            let host = HostClients { variable: &variable, root: home.path().into(), home: Some(home.path().into()) };
            assert_eq!(host.conda_channel().as_ref().map(Url::as_str), channel, "{condarc}");
        }
    }
}
