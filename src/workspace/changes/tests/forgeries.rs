//! A guest that writes git's files by hand cannot change what the user's git checks out or commits.

use super::*;
use gix::bstr::ByteSlice;
use rustix::io::Errno;

/// `a` is committed, and `forged` is the id of a blob that nothing names.
struct Forger {
    project: Project,
    genuine: String,
    forged: String,
}

fn loose(id: &str) -> String {
    format!(".git/objects/{}/{}", &id[..2], &id[2..])
}

impl Forger {
    fn new() -> Self {
        let mut project = Project::new();
        project.agent.write("forged", b"forged\n");
        let forged = project.agent.git("hash-object -w forged").unwrap().trim().into();
        Self { genuine: project.git(&["rev-parse HEAD:a"]).trim().into(), forged, project }
    }

    /// A pack of the forged blob, its true index, and one that calls it the genuine blob.
    fn pack(&self) -> [Vec<u8>; 3] {
        let script = format!("echo {} | git pack-objects -q ../made", self.forged);
        let output = std::process::Command::new("sh").args(["-c", &script]).current_dir(self.project.path("")).output();
        let name = format!("made-{}", output.unwrap().stdout.trim().as_bstr());
        let [pack, index] =
            ["pack", "idx"].map(|end| fs::read(self.project.root.path().join(&name).with_extension(end)));
        let [forged, genuine] = [&self.forged, &self.genuine].map(|id| hex::decode(id).unwrap());
        let mut lying = index.as_ref().unwrap().replace(&forged, &genuine);
        for (first, count) in lying[8..8 + 1024].chunks_mut(4).enumerate() {
            count[3] = u8::from(first >= usize::from(genuine[0]));
        }
        [pack.unwrap(), index.unwrap(), lying]
    }

    fn move_in(&mut self, bytes: &[u8], path: &str) -> Result<(), Errno> {
        self.project.agent.write("staging", bytes);
        self.project.agent.guest.rename("0/staging", &format!("0/{path}"))
    }

    #[track_caller]
    fn assert_harmless(&self) {
        assert_eq!((self.project.git(&["cat-file blob HEAD:a"]), self.project.held()), (POEM.into(), vec![]));
    }
}

#[test]
fn a_loose_object_cannot_be_given_other_content_by_any_name() {
    let mut forger = Forger::new();
    let path = loose(&forger.genuine);
    let bytes = fs::read(forger.project.path(&loose(&forger.forged))).unwrap();
    let genuine = fs::read(forger.project.path(&path)).unwrap();
    assert_eq!([&bytes, &genuine].map(|bytes| forger.move_in(bytes, &path)), [Err(Errno::ROFS), Ok(())]);
    let agent = &mut forger.project.agent;
    agent.guest.link(&format!("0/{path}"), "0/second").unwrap();
    agent.write("second", &bytes);
    forger.assert_harmless();

    let agent = &mut forger.project.agent;
    agent.remove(&path);
    agent.write("first", &genuine);
    let kept_open = agent.open("first");
    agent.guest.link("0/first", "0/third").unwrap();
    agent.guest.link("0/first", &format!("0/{path}")).unwrap();
    agent.write("third", &bytes);
    agent.guest.write_to(kept_open, &bytes).unwrap();
    agent.guest.release(kept_open);
    agent.write(&path, &bytes);
    assert_eq!(agent.read(&path).unwrap(), bytes);
    forger.assert_harmless();
}

#[test]
fn a_folder_of_objects_is_checked_as_it_is_moved_in() {
    let mut forger = Forger::new();
    let path = loose(&forger.genuine);
    let bytes = fs::read(forger.project.path(&loose(&forger.forged))).unwrap();
    let (folder, name) = path.rsplit_once('/').unwrap();
    let agent = &mut forger.project.agent;
    agent.rename(folder, "outside");
    agent.rename("outside", folder);
    forger.assert_harmless();
    let agent = &mut forger.project.agent;
    agent.rename(folder, "outside");
    agent.replace(&format!("outside/{name}"), &bytes, 0o444);
    agent.rename("outside", folder);
    assert!(!forger.project.path(&path).exists());
}

#[test]
fn a_packs_index_lands_only_if_it_is_true_whichever_comes_first() {
    let mut forger = Forger::new();
    let [pack, index, lying] = forger.pack();
    let in_store = |name: &str| format!(".git/objects/pack/{name}");
    forger.move_in(&pack, &in_store("a.pack")).unwrap();
    assert_eq!([&lying, &index].map(|it| forger.move_in(it, &in_store("a.idx"))), [Err(Errno::ROFS), Ok(())]);
    let altered = [&pack[..12], &[0], &pack[13..]].concat();
    assert_eq!(forger.move_in(&altered, &in_store("a.pack")), Err(Errno::ROFS));
    for (name, index) in [("lying", &lying), ("true", &index)] {
        forger.project.agent.write(&in_store(&format!("{name}.idx")), index);
        forger.move_in(&pack, &in_store(&format!("{name}.pack"))).unwrap();
    }
    assert_eq!(["lying.idx", "true.idx"].map(|name| forger.project.path(&in_store(name)).exists()), [false, true]);
    forger.assert_harmless();

    for extension in ["pack", "idx"] {
        fs::write(
            forger.project.path(&in_store(&format!("twin.{extension}"))),
            if extension == "idx" { &lying } else { &pack },
        )
        .unwrap();
    }
    assert_eq!(forger.project.git(&["cat-file blob HEAD:a"]), "forged\n", "git itself believes that index");
}

#[test]
fn no_pack_takes_the_name_of_one_in_a_multi_pack_index() {
    let mut forger = Forger::new();
    let [pack, ..] = forger.pack();
    forger.project.git(&["repack -qad --write-midx"]);
    let is_pack = |name: &String| name.ends_with(".pack");
    let listed = forger.project.tree().into_keys().find(is_pack).unwrap();
    let own = format!(".git/objects/pack/pack-{}.pack", hex::encode(&pack[pack.len() - 20..]));
    assert_eq!([listed, own].map(|name| forger.move_in(&pack, &name)), [Err(Errno::ROFS), Ok(())]);
}

#[test]
fn the_guests_gc_leaves_the_host_no_cache_of_its_making_and_no_stale_one() {
    let mut project = Project::new();
    project.git(&["commit -qm two --allow-empty", "gc -q", "multi-pack-index write"]);
    let caches =
        [".git/objects/info/commit-graph", ".git/objects/pack/multi-pack-index"].map(|name| project.path(name));
    assert!(caches.iter().all(|cache| cache.exists()));
    project.agent_git(&["reset -q --hard HEAD~", "reflog expire --expire=all --all", "gc -q --prune=now"]);
    project.agent_git(&["multi-pack-index write", "fsck"]);
    assert!(caches.iter().all(|cache| !cache.exists()));
    assert_eq!((project.git(&["fsck"]), project.held()), (String::new(), vec![]));
}

#[test]
fn a_tree_that_the_index_has_cached_gets_into_no_commit_unless_it_is_true() {
    let mut project = Project::new();
    project.write("tools/.envrc", "forged\n");
    let forged = project.git(&["add tools", "write-tree --prefix=tools"]);
    project.write("tools/.envrc", "user\n");
    let genuine = project.git(&["commit -qam user", "rev-parse HEAD:tools"]);
    project.restart();
    let index = fs::read(project.path(".git/index")).unwrap();
    let [forged, genuine] = [forged, genuine].map(|id| hex::decode(id.trim()).unwrap());
    project.agent.replace(".git/index", &index, 0o644);
    assert_eq!(fs::read(project.path(".git/index")).unwrap(), index);
    project.agent.replace(".git/index", &index.replace(&genuine, &forged), 0o644);
    project.write("a", "more\n");
    assert_eq!(project.git(&["add a", "commit -qm next", "show HEAD:tools/.envrc"]), "user\n");
}

#[test]
fn a_split_index_is_checked_like_any_other() {
    let mut project = Project::new();
    project.write("b", "b\n");
    project.git(&["add b", "commit -qm b", "config core.splitIndex true", "update-index --split-index"]);
    project.git(&["config splitIndex.maxPercentChange 100"]);
    project.restart();
    project.agent.append("a", b"6\n");
    project.agent.write("c", b"c\n");
    project.agent_git(&["rm -q b", "add a c"]);
    assert_eq!(project.git(&["status --short"]), "M  a\nD  b\nA  c\n");
    let blob = project.git(&["rev-parse :c"]);
    project.agent_git(&[&format!("update-index --add --cacheinfo 100644,{},.envrc", blob.trim())]);
    assert_eq!(project.git(&["ls-files"]), "a\nc\n");
}

#[test]
fn a_sparse_index_can_be_written_anew() {
    let mut project = Project::new();
    for name in ["in/a", "out/a", ".vscode/tasks.json"] {
        project.write(name, POEM);
    }
    project.git(&["add -A", "commit -qm more", "config index.threads true", "sparse-checkout set --sparse-index in"]);
    project.restart();
    project.agent.append("in/a", b"6\n");
    project.agent_git(&["commit -qam agent"]);
    assert_eq!(project.git(&["status --short", "ls-files --sparse"]), ".vscode/\na\nin/a\nout/\n");
    project.agent_git(&["sparse-checkout disable"]);
    assert_eq!((project.git(&["status --short", "ls-files -t out"]), project.held()), ("H out/a\n".into(), vec![]));
}

#[test]
fn an_lfs_object_has_to_match_its_name() {
    let mut project = Project::new();
    let large = format!(".git/lfs/objects/aa/bb/{}", sbx_base::hash::sha256(b"large\n"));
    project.write(&large, "large\n");
    project.agent.write(&large, b"other\n");
    assert_eq!(project.read(&large), "large\n");
    project.agent.remove(&large);
    project.agent.write(&large, b"large\n");
    assert_eq!(project.read(&large), "large\n");
}

#[test]
fn a_rerere_resolution_stays_the_guests() {
    let mut project = Project::new();
    let resolution = format!(".git/rr-cache/{}/postimage", sbx_base::hash::sha256(b"conflict"));
    project.write(&resolution, "user\n");
    project.agent.write(&resolution, b"other\n");
    assert_eq!(project.read(&resolution), "user\n");
}
