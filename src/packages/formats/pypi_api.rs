//! PyPI's JSON API, from which Poetry takes a release's files and dependencies.

use serde_json::{Value, json};
use url::Url;

use crate::Package;

/// Where an index has the API, if it is laid out as PyPI is: `pypi/` beside `simple/`.
pub fn root(index: &Url) -> Option<Url> {
    index.path().ends_with("/simple/").then(|| index.join("../pypi/").ok()).flatten()
}

/// To Python, 1.2 and 1.02.0 are one version. A wheel's name has `_` for any other sign.
pub fn is_same_version(a: &str, b: &str) -> bool {
    let fold = |version: &str| {
        let version = version.to_ascii_lowercase().replace(['_', '-'], ".");
        let mut parts = Vec::from_iter(version.split('.').map(|part| part.trim_start_matches('0').to_owned()));
        while parts.pop_if(|part| part.is_empty()).is_some() {}
        parts
    };
    fold(a) == fold(b)
}

/// The `Summary` field of a package's core metadata.
pub fn summary(metadata: &str) -> String {
    let mut fields = metadata.lines().take_while(|line| !line.is_empty());
    fields.find_map(|line| line.strip_prefix("Summary:")).unwrap_or_default().trim().into()
}

/// The page of a release that has these `files`, as a listing in JSON has them. It leaves the dependencies open, so
/// Poetry reads them from the files.
pub fn release_page(package: &Package, summary: &str, files: &[Value]) -> Value {
    let entry = |file: &Value| {
        let name = file["filename"].as_str().unwrap_or_default();
        let kind = match name.rsplit_once('.') {
            Some((_, "whl")) => "bdist_wheel",
            Some((_, "egg")) => "bdist_egg",
            _ => "sdist",
        };
        json!({
            "filename": name, "packagetype": kind, "digests": file["hashes"], "size": file["size"],
            "requires_python": file["requires-python"], "upload_time_iso_8601": file["upload-time"],
        })
    };
    let info = json!({
        "name": package.name.as_str(), "version": package.version, "summary": summary, "requires_dist": null,
        "requires_python": files.iter().find_map(|file| file["requires-python"].as_str()),
    });
    json!({ "info": info, "urls": Vec::from_iter(files.iter().map(entry)) })
}

/// Leaves in a release's `page` only the listing's `files`, at the listing's URLs, and yanked where they are there.
pub fn align_with_listing(page: &mut Value, files: &[Value]) {
    let Some(entries) = page.get_mut("urls").and_then(Value::as_array_mut) else { return };
    entries.retain_mut(|entry| {
        let file = files.iter().find(|file| file["filename"] == entry["filename"]);
        let Some((file, entry)) = file.zip(entry.as_object_mut()) else { return false };
        let reason = file["yanked"].as_str();
        entry.insert("url".into(), file["url"].clone());
        entry.insert("yanked".into(), (reason.is_some() || file["yanked"] == true).into());
        entry.insert("yanked_reason".into(), reason.into());
        true
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_the_same_in_each_spelling() {
        for (a, b) in [("1.2", "1.02.0"), ("1.0RC1", "1.0rc1"), ("1+a.b", "1+a_b")] {
            assert!(is_same_version(a, b), "{a} {b}");
        }
        for (a, b) in [("1.2", "1.20"), ("1.0.1", "1.1"), ("1.0", "1.0rc1")] {
            assert!(!is_same_version(a, b), "{a} {b}");
        }
    }
}
