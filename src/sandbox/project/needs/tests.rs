//! What applies by itself, what waits for a yes, and which source wins.

use super::*;
use crate::project::{Project, Trust};
use sbx_base::home::Home;
use std::fs;

struct Folder(tempfile::TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(folder.0.path().join("project/.git")).unwrap();
        for (name, text) in files {
            fs::write(folder.0.path().join("project").join(name), text).unwrap();
        }
        folder
    }

    fn look(&self, flags: &KitOptions) -> (EffectiveProject, Needs) {
        let file = self.0.path().join("project/sbx.toml");
        let trust = Trust::open(&Trust::path(&Home::under(self.0.path()))).unwrap();
        let project = trust.judge(&file, Project::load(&file).unwrap(), &Default::default());
        let needs = Needs::new(Survey::of(file.parent().unwrap(), "/p", &project), &project, flags, |_| false);
        (project, needs)
    }

    fn needs(&self) -> Needs {
        self.look(&KitOptions::default()).1
    }

    fn trust(&self) {
        let (project, needs) = self.look(&KitOptions::default());
        let file = self.0.path().join("project/sbx.toml");
        Trust::grant(&Home::under(self.0.path()), &file, &project, &needs.waiting).unwrap();
    }
}

fn tools(needs: &Needs) -> Vec<String> {
    needs.versions().iter().map(|tool| tool.spec.to_string()).collect()
}

#[test]
fn a_tool_applies_by_itself_and_its_registry_after_a_yes() {
    let folder = Folder::with(&[(".nvmrc", "22"), (".tool-versions", "golang 1.23.4")]);
    assert_eq!(folder.needs().tools.len(), 2);
    assert_eq!(folder.needs().waiting, ["let go download from @go"]);
    assert!(folder.look(&KitOptions::default()).0.tool_entries().is_empty());
    folder.trust();
    assert!(folder.needs().waiting.is_empty());
    assert_eq!(folder.look(&KitOptions::default()).0.tool_entries()[0].1.to_string(), "allow @go");
}

#[test]
fn a_flag_outranks_sbx_toml_and_that_a_version_file() {
    let folder = Folder::with(&[(".nvmrc", "20"), ("sbx.toml", "tools = ['node@22']")]);
    assert_eq!(tools(&folder.needs()), ["node@20"]);
    folder.trust();
    assert_eq!(tools(&folder.needs()), ["node@22"]);
    assert_eq!(folder.needs().notes, ["sbx.toml has node@22, which overrides node@20 in .nvmrc"]);
    let with_flag =
        |tool: &str| folder.look(&KitOptions { tools: vec![tool.parse().unwrap()], ..Default::default() }).1;
    assert!(with_flag("node@24").tools.is_empty());
    assert_eq!(tools(&with_flag("node")), ["node@22"]);
}

#[test]
fn a_dev_container_waits_as_a_whole_whenever_it_changes() {
    let text = r#"{"containerEnv": {"A": "1", "ANTHROPIC_BASE_URL": "https://a.test"}, "postCreateCommand": "make"}"#;
    let folder = Folder::with(&[(".devcontainer.json", text)]);
    assert_eq!(folder.needs().waiting, ["devcontainer.json: set A=1", "devcontainer.json: at set-up, run make"]);
    assert!(folder.needs().container.is_none());
    folder.trust();
    assert_eq!(folder.needs().container.unwrap().ignored, ["ANTHROPIC_BASE_URL"]);
    fs::write(folder.0.path().join("project/.devcontainer.json"), text.replace("make", "other")).unwrap();
    assert!(folder.needs().container.is_none() && folder.needs().waiting.len() == 2);
}

#[test]
fn a_compose_files_database_is_a_service_unless_docker_was_chosen() {
    let folder = Folder::with(&[("compose.yaml", "services:\n  db:\n    image: postgres:16\n  web:\n    build: .\n")]);
    assert_eq!(tools(&folder.needs()), ["postgres@16"]);
    assert!(folder.needs().waiting[0].contains("docker") && !folder.needs().has_docker);
    let (_, chosen) = folder.look(&KitOptions { mixins: vec!["docker".parse().unwrap()], ..Default::default() });
    assert!(chosen.services.is_empty() && chosen.waiting.is_empty());
}

#[test]
fn detection_is_turned_off_without_trust() {
    assert!(Folder::with(&[(".nvmrc", "22"), ("sbx.toml", "detect = false")]).needs().tools.is_empty());
}

#[test]
fn a_tool_without_a_version_follows_its_version_file() {
    let folder = Folder::with(&[(".nvmrc", "22"), ("sbx.toml", "tools = ['node', 'python@>=3.10,<4']")]);
    folder.trust();
    assert_eq!(tools(&folder.needs()), ["node@22", "python@>=3.10,<4"]);
}

#[test]
fn only_the_lines_of_a_file_that_waits_are_withheld() {
    let compose = "services:\n  web:\n    build: .\n";
    let folder = Folder::with(&[("compose.yaml", compose), (".devcontainer.json", r#"{"postCreateCommand": "new"}"#)]);
    let old = ["run the service redis@7".to_owned(), "devcontainer.json: at set-up, run old".into()];
    let (project, needs) = folder.look(&KitOptions::default());
    assert_eq!(needs.missing(&project, &old), (vec![&old[1]], vec![&old[0]]));
}
