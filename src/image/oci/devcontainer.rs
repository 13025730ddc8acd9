//! The image that a project's `devcontainer.json` names.

use super::Source;
use sbx_host::fs::{Symlinks, open_beneath};
use std::fs::File;
use std::io::Read;
use std::path::Path;

const PLACES: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];
const MAX_FILE: u64 = 256 << 10;
const MAX_BRACKETS: usize = 256;

fn read(folder: &File, name: &str) -> Option<String> {
    let file = open_beneath(folder, name, Symlinks::Refuse).ok()?;
    file.metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_FILE)?;
    std::io::read_to_string(file.take(MAX_FILE)).ok()
}

/// A guest may have written the file, so only a well-formed reference to a registry comes back.
pub fn devcontainer_image(folder: &Path) -> Option<String> {
    let folder = File::open(folder).ok()?;
    image_in(&PLACES.iter().find_map(|name| read(&folder, name))?)
}

fn image_in(text: &str) -> Option<String> {
    // The parser recurses.
    let text =
        Some(text.trim_start_matches('\u{feff}')).filter(|text| text.matches(['[', '{']).count() <= MAX_BRACKETS)?;
    let settings: serde_json::Value = jsonc_parser::parse_to_serde_value(text, &Default::default()).ok()?;
    let image = settings.get("image")?.as_str()?.trim();
    matches!(image.parse(), Ok(Source::Registry(_))).then(|| image.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn only_a_plain_file_with_a_reference_is_offered() {
        let root = tempfile::tempdir().unwrap();
        let text = "\u{feff}{\r\n// why\r\n\"image\": \"a.test/b:1\", /* c */\r\n}";
        let folder = root.path().join("project");
        std::fs::create_dir(&folder).unwrap();
        std::fs::write(root.path().join("devcontainer.json"), text).unwrap();
        std::os::unix::fs::symlink("..", folder.join(".devcontainer")).unwrap();
        assert_eq!(devcontainer_image(&folder), None);
        std::fs::write(folder.join(".devcontainer.json"), text).unwrap();
        assert_eq!(devcontainer_image(&folder).unwrap(), "a.test/b:1");
        std::fs::write(folder.join(".devcontainer.json"), format!("{text}{}", " ".repeat(MAX_FILE as usize))).unwrap();
        assert_eq!(devcontainer_image(&folder), None);
        for text in [r#"{"image": "/home/a.tar"}"#, r#"{"image": "a; b"}"#, r#"{"build": {}}"#, &"[".repeat(99_999)] {
            assert_eq!(image_in(text), None);
        }
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(256))]
        #[test]
        fn what_is_offered_can_be_pasted_into_a_shell(name in "[a:/.$;' \\\\é\u{1b}-]{0,8}", end in "[}/*,\"\n]{0,3}") {
            let offered = image_in(&format!("{{\"image\": \"{name}\"{end}")).unwrap_or_default();
            prop_assert!(offered.chars().all(|c| "a:/.-".contains(c)));
        }
    }
}
