//! Chooses among the versions of a tool that its source has.

use anyhow::Result;
use sbx_base::error::with_next_step;
use sbx_detect::{ToolSpec, Version, VersionReq};
use sbx_image::Base;
use sbx_kit::ToolRecipe;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

/// For so long a version that was missing is not looked for again, since that takes a download of the index.
const REMEMBERED: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct NoSuchVersion {
    tool: String,
    /// The narrowest range around the one that was asked for that has a version. Absent if there is no such tool.
    pub nearest: Option<VersionReq>,
}

impl std::fmt::Display for NoSuchVersion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.nearest.is_some() { "there is no such version" } else { "conda-forge has no such package" })
    }
}

impl std::error::Error for NoSuchVersion {}

impl NoSuchVersion {
    fn with_hint(self) -> anyhow::Error {
        let hint = match self.nearest.clone() {
            Some(version) => format!("--tool {}", ToolSpec { name: self.tool.clone(), version }),
            None => match sbx_base::text::near_miss(&self.tool, sbx_detect::KNOWN_TOOLS.iter().copied()) {
                Some(meant) => format!("--tool {meant}"),
                None => "the name that it has there".into(),
            },
        };
        with_next_step(self, hint)
    }

    fn path(layer: &Base) -> PathBuf {
        layer.0.with_extension("missing")
    }

    /// Fails if `layer` has lately failed so.
    pub(super) fn recall(layer: &Base) -> Result<()> {
        let read = || {
            let path = Self::path(layer);
            path.metadata().ok()?.modified().ok()?.elapsed().ok().filter(|age| *age < REMEMBERED)?;
            serde_json::from_slice::<Self>(&std::fs::read(path).ok()?).ok()
        };
        read().map_or(Ok(()), |missing| Err(missing.with_hint()))
    }

    pub(super) fn remember(error: &anyhow::Error, layer: &Base) {
        if let Some(Ok(text)) = error.downcast_ref::<Self>().map(serde_json::to_vec)
            && let Err(error) = std::fs::write(Self::path(layer), text)
        {
            tracing::debug!("cannot note that a version is missing: {error}");
        }
    }
}

/// Those of the `available` versions that may be installed, the newest first. There is at least one.
pub(super) fn choose(tool: &ToolSpec, recipe: &ToolRecipe, available: Vec<String>) -> Result<Vec<String>> {
    // A pre-release does not parse.
    let mut all = Vec::from_iter(available.into_iter().filter_map(|text| Some((text.parse::<Version>().ok()?, text))));
    all.sort_by(|a, b| b.cmp(a));
    let has = |range: &VersionReq| all.iter().any(|(version, _)| range.matches(version));
    if !has(&tool.version) {
        let wider = std::iter::successors(tool.version.widened(), VersionReq::widened).chain([VersionReq::any()]);
        return Err(NoSuchVersion { tool: tool.name.clone(), nearest: wider.into_iter().find(has) }.with_hint());
    }
    all.retain(|(version, _)| tool.version.matches(version));
    if let Some(preferred) = &recipe.prefer
        && all.iter().any(|(version, _)| preferred.matches(version))
    {
        all.retain(|(version, _)| preferred.matches(version));
    }
    Ok(all.into_iter().map(|(_, text)| text).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(wanted: &str) -> Result<String> {
        let available = ["20.9.0", "20.12.2", "22.3.0", "24.1.0", "26.0.0", "27.0.0rc1"].map(String::from);
        Ok(choose(&format!("node@{wanted}").parse()?, &ToolRecipe::of("node"), available.into())?.swap_remove(0))
    }

    #[test]
    fn the_newest_that_fits_is_chosen_and_an_open_range_gets_the_preferred_series() {
        let chosen = ["20", "20.9.0", ">=22", ">=25", "*"].map(|wanted| node(wanted).unwrap());
        assert_eq!(chosen, ["20.12.2", "20.9.0", "24.1.0", "26.0.0", "24.1.0"]);
    }

    #[test]
    fn a_missing_version_names_the_nearest_and_is_remembered() {
        let folder = tempfile::tempdir().unwrap();
        let layer = Base(folder.path().join("tool-1"));
        NoSuchVersion::recall(&layer).unwrap();
        NoSuchVersion::remember(&node("20.11.1").unwrap_err(), &layer);
        let recalled = NoSuchVersion::recall(&layer).unwrap_err();
        assert_eq!(sbx_base::error::Report::from(&recalled).hint.unwrap(), "--tool node@20");
        assert!(node("27").unwrap_err().downcast::<NoSuchVersion>().unwrap().nearest.unwrap().is_any());
    }
}
