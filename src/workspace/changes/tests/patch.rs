//! Patches, judged by git itself.

use super::*;
use proptest::prelude::*;

impl Project {
    /// Of every run, with what it leaves out.
    pub(super) fn patch(&self) -> (Vec<u8>, Vec<Omission>) {
        let changes = self.changes();
        let mut listed = changes.list(Runs::All);
        listed.retain(|change| !change.is_in_git_folder);
        let format = PatchFormat::new(&self.path(""), true);
        let mut patch = Vec::new();
        let write = |file| format.write(&mut patch, &changes.file_patch(file)).unwrap();
        let omissions = pair_renames(&listed).into_iter().filter_map(write).collect();
        (patch, omissions)
    }

    /// Its lines that add or remove one.
    pub(super) fn changed_lines(&self) -> Vec<String> {
        let patch = String::from_utf8(self.patch().0).unwrap();
        let is_change =
            |line: &&str| line.starts_with(['+', '-']) && !line.starts_with("+++") && !line.starts_with("---");
        patch.lines().filter(is_change).map(Into::into).collect()
    }

    fn git_apply(&self, patch: &[u8], options: &str) {
        fs::write(self.root.path().join("patch"), patch).unwrap();
        let outcome =
            test_agent::git(&self.path(""), &format!("apply --whitespace=nowarn --allow-empty{options} ../patch"));
        assert!(outcome.is_ok(), "{outcome:?}\n{}", String::from_utf8_lossy(patch));
    }

    /// As git sees them.
    fn files(&self) -> String {
        self.git(&["add -A", "ls-files -s"])
    }

    /// Asserts that the patch leads back to `before`, and from there to the present.
    fn assert_round_trip(&self, before: &str) {
        let after = self.files();
        let (patch, _) = self.patch();
        self.git_apply(&patch, " -R");
        assert_eq!(self.files(), before);
        self.git_apply(&patch, "");
        assert_eq!(self.files(), after);
    }
}

#[test]
fn git_applies_every_kind_of_change_both_ways() {
    let mut project = Project::new();
    let large = Vec::from_iter((0..2_000_000u32).map(|at| (at.wrapping_mul(at) >> 9) as u8));
    for name in ["gone", "tool", "moved", "moved and edited", "to-link", "to-folder", "dir/inner", "to-binary"] {
        project.write(name, POEM);
    }
    project.write("large", &large);
    project.write("empty", "");
    let before = project.files();
    let agent = &mut project.agent;
    ["gone", "empty", "to-link", "to-folder"].into_iter().for_each(|name| agent.remove(name));
    agent.set_mode("tool", 0o755);
    agent.rename("moved", "dir/\"moved\"");
    agent.rename("moved and edited", "new name ");
    agent.append("new name ", b"6");
    agent.link("to-link", "a");
    agent.make_folder("to-folder");
    agent.write("to-folder/new", b"");
    agent.write("to-binary", b"\0\xff");
    agent.append("large", b"\0more");
    agent.write("a", b"1\r\n2\n\xe9\n4\r5");
    for name in ["tab\t", "line\nbreak", "\u{1b}[2J", "back\\slash", "caf\u{e9}", "a b/c", "-dash"] {
        agent.write(&name.replace('/', " "), b"--- a/x\n+++ b/x\n@@ -1 +1 @@\n");
    }
    assert_eq!(project.patch().1, []);
    project.assert_round_trip(&before);
}

#[test]
fn a_rename_has_no_content() {
    let mut project = Project::new();
    project.agent.rename("a", "b");
    assert_eq!(project.patch().0, b"diff --git a/a b/b\nrename from a\nrename to b\n");
}

#[test]
fn a_held_or_masked_file_is_left_out() {
    let mut project = Project::new();
    project.write(".env", "KEY=hush\n");
    project.agent.write(".envrc", b"run\n");
    project.agent.append(".env", b"MORE=1\n");
    assert_eq!(project.patch().0, b"");
}

#[test]
fn the_users_lines_between_two_edits_are_only_context() {
    let mut project = Project::new();
    project.agent.append("a", b"first\n");
    project.write("a", format!("{POEM}first\nmine\n"));
    project.agent.append("a", b"second\n");
    assert_eq!(project.changed_lines(), ["+first", "+second"]);
    project.git_apply(&project.patch().0, " -R");
    assert_eq!(project.read("a"), format!("{POEM}mine\n"));
}

#[test]
fn the_patch_still_fits_after_an_edit_of_the_users_nearby() {
    let mut project = Project::new();
    project.agent.write("a", b"1\nagent\n3\n4\n5\n");
    project.write("a", "1\nagent\n3\nmine\n5\n");
    let (patch, _) = project.patch();
    assert!(!String::from_utf8_lossy(&patch).contains("mine"));
    project.git_apply(&patch, " -R");
    assert_eq!(project.read("a"), "1\n2\n3\nmine\n5\n");
}

fn content() -> impl Strategy<Value = Vec<u8>> {
    let pieces: Vec<&[u8]> =
        vec![b"a\n", b"a\n", b"b\n", b"c\n", b"\n", b"d\r\n", b"\xff", b"\r", b"-- x\n", b"\\ y\n"];
    (prop::collection::vec(prop::sample::select(pieces), 0..30), prop::bool::weighted(0.1))
        .prop_map(|(pieces, is_binary)| [pieces.concat(), vec![0; is_binary.into()]].concat())
}

proptest! {
    #![proptest_config(sbx_testing::seeded(12))]
    #[test]
    fn git_applies_the_patch_between_any_two_contents(files in prop::collection::vec((content(), content()), 12)) {
        let mut project = Project::new();
        files.iter().enumerate().for_each(|(at, (old, _))| project.write(&format!("f{at}"), old));
        let before = project.files();
        files.iter().enumerate().for_each(|(at, (_, new))| project.agent.write(&format!("f{at}"), new));
        project.assert_round_trip(&before);
    }
}
