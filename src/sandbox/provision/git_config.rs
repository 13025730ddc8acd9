//! Has the guest's git act as the user's does in each folder: with the same identity, ignore rules and signing.

use super::git_signing::{self, AgentKeys, Signing};
use crate::context::Context;
use crate::model::env_vars;
use crate::model::spec::Spec;
use gix::config::path::interpolate;
use gix::config::{File, Source, file};
use sbx_base::env::Env;
use sbx_protocol::{AGENT_HOME, Content, FileEdit};
use sbx_workspace::Share;
use sbx_workspace::clone::Repository;
use sbx_workspace::guard::ScanContext;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

/// It is included from git's settings in the guest, and the others lie beside it.
pub const CONFIG: &str = "/etc/sbx/git/config";
/// Of the repositories right inside a shared folder, so many get settings of their own.
const MAX_INNER: usize = 64;
/// Git takes the first of these that is set. The keys are the guest's, and any `user.*` there is weaker than the rest.
const IDENTITY: [(&str, Option<&str>); 6] = [
    ("user.name", None),
    ("user.email", None),
    ("author.name", Some("GIT_AUTHOR_NAME")),
    ("author.email", Some("GIT_AUTHOR_EMAIL")),
    ("committer.name", Some("GIT_COMMITTER_NAME")),
    ("committer.email", Some("GIT_COMMITTER_EMAIL")),
];

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// What git's settings come to in one folder of the host's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Settings {
    identity: Vec<(String, String)>,
    /// The user's own ignore rules.
    ignored: String,
    /// Where a config that the guest may read too says that those are.
    named_file: Option<String>,
    signing: Option<Signing>,
}

/// A command gathers it, since a supervisor has no environment.
#[derive(Default, Serialize, Deserialize)]
pub struct HostGit {
    /// Each folder on the host and in the guest. The first is the working folder, whose settings hold elsewhere too.
    folders: Vec<(PathBuf, String, Settings)>,
    /// Where the guest has the working folder's git folder, if that is outside it.
    outer_git: Option<String>,
}

/// How the guest's git deals with settings that ask for signatures.
pub struct GuestSigning {
    includes: String,
    obstacle: Option<&'static str>,
}

impl GuestSigning {
    /// A command's own settings come last, and so win.
    pub fn add_to(&self, env: &mut env_vars::Variables) {
        let own = env.remove(git_signing::VARIABLE).unwrap_or_default();
        env.insert(git_signing::VARIABLE.into(), format!("{} {own}", self.includes).trim_end().into());
    }

    pub fn notice(&self) -> Option<String> {
        self.obstacle
            .map(|why| format!("your git settings ask for signing, but the guest's commits are unsigned: {why}"))
    }
}

/// The user's own config files, from the weakest to the strongest. They need not exist.
fn configs_with(variable: Variables<'_>) -> Vec<PathBuf> {
    let sources = [Source::System, Source::Git, Source::User].into_iter();
    sources.filter_map(|source| source.storage_location(&mut |name| variable(name).map(Into::into))).collect()
}

/// With its includes, conditional ones too. Git itself is not run, since a repository's config can name programs.
fn load(repository: Option<&Repository>, home: Option<&Path>, variable: Variables<'_>) -> Option<File> {
    let git_folders = repository.and_then(|repository| repository.git_folders().ok());
    let own = configs_with(variable).into_iter().map(|path| (Source::User, path));
    let local = git_folders.iter().flat_map(|[git, common]| [common.join("config"), git.join("config.worktree")]);
    let paths = own.chain(local.map(|path| (Source::Local, path))).filter(|(_, path)| path.is_file());
    let metadata = paths.map(|(source, path)| file::Metadata::from(source).at(path));
    let mut config = File::from_paths_metadata(metadata, Default::default()).ok()?.unwrap_or_default();
    let branch = repository.and_then(Repository::branch);
    let includes = file::includes::Options::follow(
        interpolate::Context { home_dir: home, ..Default::default() },
        file::includes::conditional::Context {
            git_dir: git_folders.as_ref().map(|[git, _]| &**git),
            branch_name: branch.as_ref().map(|branch| branch.as_ref()),
        },
    );
    let includes = file::includes::Options { err_on_missing_config_path: false, ..includes };
    // Git itself would refuse such a config, and what was read of it is the best that is known.
    let _ = config.resolve_includes(file::init::Options { includes, ..Default::default() });
    Some(config)
}

/// A setting from the user's own config files. Never one from a repository's, or from a file in the `shared` folders.
pub fn users_git_setting(env: &Env, key: &str, shared: &[&Path]) -> Option<String> {
    let config = load(None, env.home_dir.as_deref(), &|name| env.var(name))?;
    let is_out_of_reach = |meta: &file::Metadata| {
        let real = meta.path.as_ref().and_then(|path| path.canonicalize().ok());
        real.is_some_and(|real| !shared.iter().any(|folder| real.starts_with(folder)))
    };
    Some(config.string_filter(key, is_out_of_reach)?.to_string())
}

impl Settings {
    fn of(folder: Option<&Path>, variable: Variables<'_>) -> Self {
        let home = variable("HOME").map(PathBuf::from);
        let repository = folder.and_then(|folder| Repository::around(folder).ok().flatten());
        let config = load(repository.as_ref(), home.as_deref(), variable).unwrap_or_default();
        let count = variable("GIT_CONFIG_COUNT").and_then(|count| count.parse().ok()).unwrap_or(0usize);
        let exported = (0..count)
            .map_while(|at| variable(&format!("GIT_CONFIG_KEY_{at}")).zip(variable(&format!("GIT_CONFIG_VALUE_{at}"))));
        let exported = Vec::from_iter(exported);
        let value = |key: &str| {
            let set = exported.iter().rfind(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value.clone());
            set.or_else(|| Some(config.string(key)?.to_string()))
        };
        let identity = IDENTITY.iter().filter_map(|(key, name)| {
            // Without these, a guest's git could not commit where the user exports only the author.
            let fallbacks: &[&str] = match *key {
                "user.name" => &["GIT_AUTHOR_NAME"],
                "user.email" => &["EMAIL", "GIT_AUTHOR_EMAIL"],
                _ => &[],
            };
            let found = name
                .and_then(variable)
                .or_else(|| value(key))
                .or_else(|| fallbacks.iter().find_map(|name| variable(name)));
            Some((key.to_string(), found?))
        });
        // A repository from elsewhere could name any file of the user's.
        let of_the_user =
            config.string_filter("core.excludesfile", |meta| meta.source == Source::User).map(|it| it.to_string());
        let is_believed = |path: &String| {
            Some(path) == of_the_user.as_ref()
                || ["ignore", "exclude"]
                    .iter()
                    .any(|word| path.rsplit('/').next().is_some_and(|name| name.contains(word)))
        };
        let named_file = value("core.excludesfile");
        let default_file = || {
            Some(
                variable("XDG_CONFIG_HOME")
                    .filter(|it| !it.is_empty())
                    .map(PathBuf::from)
                    .or(Some(home.clone()?.join(".config")))?
                    .join("git/ignore"),
            )
        };
        let expand = |path: &str| match path.strip_prefix("~/") {
            Some(rest) => home.as_ref().map(|home| home.join(rest)),
            None => Some(repository.as_ref().map_or(Path::new("/"), |it| &it.top).join(path)),
        };
        let file = match &named_file {
            None => default_file(),
            Some(path) if !is_believed(path) => None,
            Some(path) => expand(path),
        };
        let is_on = |key: &str| match value(key) {
            Some(text) => gix::config::Boolean::try_from(gix::bstr::BStr::new(&text)).is_ok_and(|it| it.0),
            // A key with no `=` has no text, and is true.
            None => matches!(config.boolean(key), Ok(Some(true))),
        };
        let signing = Signing::of(&is_on, &value, &expand);
        let ignored = file.filter(|file| file.is_file()).and_then(|file| sbx_base::text::read(&file).ok().flatten());
        Self { identity: identity.collect(), ignored: ignored.unwrap_or_default(), named_file, signing }
    }

    fn config(&self, ignore_file: &str) -> String {
        let entries =
            self.identity.iter().map(|(key, value)| (&**key, &**value)).chain([("core.excludesFile", ignore_file)]);
        let entry = |(key, value): (&str, &str)| {
            key.split_once('.').map(|(section, name)| format!("[{section}]\n\t{name} = {}\n", quoted(value)))
        };
        entries.filter_map(entry).collect()
    }
}

fn quoted(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

/// The glob that matches only `path`.
fn literal(path: &str) -> String {
    path.chars().flat_map(|c| "\\*?[".contains(c).then_some('\\').into_iter().chain([c])).collect()
}

fn inner_repositories(folder: &Path) -> Vec<PathBuf> {
    let entries =
        folder.read_dir().into_iter().flatten().flatten().filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
    let mut found =
        Vec::from_iter(entries.map(|entry| entry.path()).filter(|path| path.join(".git").is_dir()).take(MAX_INNER));
    found.sort();
    found
}

impl HostGit {
    pub fn gather(env: &Env, spec: &Spec) -> Self {
        let variable = |name: &str| env.var(name);
        let cloned = spec.clone.iter().flat_map(|cloning| cloning.parts().first());
        let mut folders = Vec::from_iter(cloned.map(|part| {
            let mut settings = Settings::of(Some(&part.host), &variable);
            // A clone does not bring these along.
            let common = Repository::open(&part.host)
                .and_then(|it| it.git_folders())
                .ok()
                .map(|[_, common]| common.join("info/exclude"));
            let own = common
                .filter(|file| file.symlink_metadata().is_ok_and(|it| it.is_file()))
                .and_then(|file| sbx_base::text::read(&file).ok()?);
            settings.ignored += &format!("\n{}", own.unwrap_or_default());
            (part.host.clone(), part.guest.clone(), settings)
        }));
        for share in spec
            .direct_shares()
            .iter()
            .filter(|share| spec.outer_git.as_ref().is_none_or(|outer| outer.share != **share))
        {
            let host = Path::new(&share.host);
            let settings = Settings::of(Some(host), &variable);
            let inner = inner_repositories(host).into_iter().map(|top| (Settings::of(Some(&top), &variable), top));
            let inner = Vec::from_iter(inner.filter(|(own, _)| *own != settings).map(|(own, top)| {
                let target = Path::new(&share.target).join(top.file_name().unwrap_or_default());
                (top, target.to_string_lossy().into_owned(), own)
            }));
            folders.push((host.into(), share.target.clone(), settings));
            folders.extend(inner);
        }
        if folders.is_empty() {
            folders.push((PathBuf::new(), String::new(), Settings::of(None, &variable)));
        }
        let is_shared = |path: &str| {
            spec.direct_shares()
                .iter()
                .any(|it| [&it.host, &it.target].iter().any(|root| Path::new(path).starts_with(root)))
        };
        for (.., settings) in &mut folders {
            let in_guest = settings
                .named_file
                .take()
                .map(|path| path.strip_prefix("~/").map_or(path.clone(), |rest| format!("{AGENT_HOME}/{rest}")));
            settings.named_file = in_guest.filter(|path| {
                path.starts_with('/') && !path.contains("..") && !is_shared(path) && !settings.ignored.is_empty()
            });
            // First, so that any rule of the user's outranks them.
            settings.ignored.insert_str(0, &sbx_workspace::guard::built_in_ignore_rules());
        }
        Self { folders, outer_git: spec.outer_git.as_ref().map(|outer| outer.share.target.clone()) }
    }

    /// The user's own ignore rules for a shared folder.
    pub fn ignored_in(&self, folder: &Path) -> &str {
        self.folders.iter().find(|(host, ..)| host == folder).map_or("", |(.., settings)| &settings.ignored)
    }

    /// Each file from which the guest's git reads the user's ignore rules, and those rules.
    pub fn ignore_files(&self) -> Vec<(String, String)> {
        let numbered = self.folders.iter().enumerate().map(|(number, (.., settings))| (number, settings));
        let files = numbered.flat_map(|(number, settings)| {
            let paths = [Some(format!("{CONFIG}.{number}.ignore")), settings.named_file.clone()];
            paths.into_iter().flatten().map(|path| (path, settings.ignored.clone()))
        });
        files.collect()
    }

    /// `agent` is the socket of the SSH agent that the guest has. It is asked each time, since keys come and go.
    pub async fn signing(&self, agent: Option<&Path>) -> Option<GuestSigning> {
        if self.folders.iter().all(|(.., settings)| settings.signing.is_none()) {
            return None;
        }
        let keys = match agent {
            Some(socket) => Some(AgentKeys::list(socket).await),
            None => None,
        };
        let mut includes = Vec::new();
        let mut obstacle = None;
        for (number, (_, guest, settings)) in self.folders.iter().enumerate().filter(|(_, it)| !it.1.is_empty()) {
            let file = match settings.signing.as_ref().map(|signing| signing.obstacle(keys.as_ref())) {
                Some(None) => format!("{CONFIG}.{number}.signed"),
                unsigned => {
                    obstacle = obstacle.or(unsigned.flatten());
                    git_signing::UNSIGNED.into()
                }
            };
            let places = [guest].into_iter().chain(self.outer_git.iter().filter(|_| number == 0));
            includes.extend(places.map(|place| git_signing::include_in(&literal(place), &file)));
        }
        (!includes.is_empty()).then(|| GuestSigning { includes: includes.join(" "), obstacle })
    }

    pub fn files(&self) -> Vec<FileEdit> {
        let mut files = self.ignore_files();
        let mut main = String::new();
        for (number, (_, guest, settings)) in self.folders.iter().enumerate() {
            let config = settings.config(&format!("{CONFIG}.{number}.ignore"));
            let signed = settings.signing.as_ref().and_then(Signing::config);
            files.extend(signed.map(|signed| (format!("{CONFIG}.{number}.signed"), signed)));
            if number == 0 {
                main += &config;
                continue;
            }
            let pattern = literal(guest);
            main += &format!("[includeIf {}]\n\tpath = {CONFIG}.{number}\n", quoted(&format!("gitdir:{pattern}/")));
            files.push((format!("{CONFIG}.{number}"), config));
        }
        files.push((CONFIG.into(), main));
        files.into_iter().map(|(path, text)| FileEdit { path, content: Content::Text(text) }).collect()
    }
}

/// What bears on these shares from outside them.
pub(crate) fn scan_context(ctx: &Context<'_>, git: &HostGit, shares: &[Share]) -> ScanContext {
    let roots =
        Vec::from_iter(shares.iter().map(|share| Path::new(&share.host)).map(|root| (root, git.ignored_in(root))));
    let mut context = ScanContext::gather(ctx.env, &ctx.home, configs_with(&|name| ctx.env.var(name)), &roots);
    // In the ledger, whatever starts with a slash is a path of the host's.
    context.ignore_files = git
        .ignore_files()
        .into_iter()
        .map(|(path, text)| (path.trim_start_matches('/').into(), format!("\n{text}")))
        .collect();
    context
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;
    use std::process::Command;

    /// Runs `setup` in a new repository in a new home, and has real git say who commits there and what is ignored.
    fn agrees_with_git(setup: &str, exported: &[(&str, &str)]) -> (String, bool) {
        let home = tempfile::tempdir().unwrap();
        let home = home.path().canonicalize().unwrap();
        let project = home.join("work/app");
        fs::create_dir_all(&project).unwrap();
        let all = [&[("HOME", home.to_str().unwrap()), ("GIT_CONFIG_NOSYSTEM", "1")], exported].concat();
        let run = |script: &str, variables: &[(&str, &str)]| {
            let mut bash = Command::new("bash");
            bash.args(["-c", script]).current_dir(&project).env_clear().env("PATH", env!("PATH"));
            String::from_utf8(bash.envs(variables.iter().copied()).output().unwrap().stdout).unwrap()
        };
        let start = r#"git init -qb topic; git remote add origin https://corp.test/a; touch a.private; echo '*.private' > ~/rules-ignore
            printf '[user]\nname = Me\nemail = me@home.test\n' > ~/.gitconfig
            printf '[user]\nemail = me@corp.test\n[core]\nexcludesFile = ~/rules-ignore\n' > ~/corp"#;
        let ask = "for who in AUTHOR COMMITTER; do git var GIT_${who}_IDENT | cut -d'>' -f1; done; git check-ignore a.private";
        let on_host = run(&format!("{start}; {setup}; {ask}"), &all);

        let settings = Settings::of(Some(&project), &|name| all.iter().find(|it| it.0 == name).map(|it| it.1.into()));
        let [config, ignore] = ["guest", "guest-ignore"].map(|name| home.join(name).to_str().unwrap().to_owned());
        fs::write(&config, settings.config(&ignore)).and_then(|()| fs::write(&ignore, &settings.ignored)).unwrap();
        let in_guest = run(&format!("rm -rf .git; git init -q; {ask}"), &[("GIT_CONFIG_SYSTEM", &config)]);
        assert_eq!(in_guest, on_host, "{setup}");
        (on_host.lines().next().unwrap().into(), on_host.ends_with("a.private\n"))
    }

    #[test]
    fn every_kind_of_include_gives_the_same_identity_and_ignore_rules() {
        for condition in
            ["gitdir:~/work/", "gitdir/i:~/WORK/", "onbranch:top*", "hasconfig:remote.*.url:https://corp.test/**"]
        {
            let setup = format!("git config --global 'includeIf.{condition}.path' corp");
            assert_eq!(agrees_with_git(&setup, &[]), ("Me <me@corp.test".into(), true), "{condition}");
        }
        assert_eq!(agrees_with_git("git config include.path ~/corp", &[]), ("Me <me@corp.test".into(), true));
        let elsewhere = "git config --global 'includeIf.gitdir:~/other/.path' corp";
        assert_eq!(agrees_with_git(elsewhere, &[]), ("Me <me@home.test".into(), false));
    }

    #[test]
    fn environment_variables_and_the_default_ignore_file_count_too() {
        let exported = [
            ("GIT_AUTHOR_NAME", "A \"B\""),
            ("GIT_CONFIG_COUNT", "1"),
            ("GIT_CONFIG_KEY_0", "user.email"),
            ("GIT_CONFIG_VALUE_0", "v@a.test"),
        ];
        let (author, is_ignored) =
            agrees_with_git("mkdir -p ~/.config/git; cp ~/rules-ignore ~/.config/git/ignore", &exported);
        assert!(author.ends_with("<v@a.test") && is_ignored);
    }

    #[test]
    fn a_repositorys_own_config_cannot_have_any_file_copied_into_the_guest() {
        let folder = tempfile::tempdir().unwrap();
        let script = "git init -q; echo hush > diary; git config core.excludesFile \"$PWD/diary\"";
        assert!(Command::new("bash").args(["-ec", script]).current_dir(&folder).status().unwrap().success());
        assert_eq!(Settings::of(Some(folder.path()), &|_| None).ignored, "");
    }
}
