//! A private sbx home and workspace for one test. All tests share one cache, so images are built once.

use serde_json::Value;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Only there so that a hang fails. Nothing here measures speed.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Rig {
    _root: tempfile::TempDir,
    pub root: PathBuf,
    pub workspace: PathBuf,
    pub env: Vec<(&'static str, String)>,
}

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "{self:#?}");
        self.out
    }

    /// It ended with `status`, and said all of `words`.
    #[track_caller]
    pub fn fails(&self, status: i32, words: &[&str]) {
        assert!(
            self.status == status && words.iter().all(|word| self.err.contains(word)),
            "wanted {status} and {words:?}: {self:#?}"
        );
    }
}

pub fn cache() -> PathBuf {
    std::env::var_os("SBX_CACHE_DIR").map_or(Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"), Into::into)
}

/// Emulation, whatever this computer has. Only the lab says otherwise.
pub fn backend() -> String {
    std::env::var("SBX_TEST_BACKEND").unwrap_or("tcg".into())
}

pub fn is_emulated() -> bool {
    backend() == "tcg"
}

pub fn finish(command: &mut Command, input: &[u8]) -> Ran {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut stdin, input) = (child.stdin.take().unwrap(), input.to_vec());
    std::thread::spawn(move || stdin.write_all(&input));
    let ((_running, ended), pid) = (std::sync::mpsc::channel::<()>(), child.id() as i32);
    // Long enough to build the images, or to wait for another test that does.
    std::thread::spawn(move || {
        if ended.recv_timeout(4 * PATIENCE) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
            kill(pid, rustix::process::Signal::KILL);
        }
    });
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let status = output.status.code().unwrap_or_else(|| -output.status.signal().unwrap());
    Ran { status, out: text(&output.stdout), err: text(&output.stderr) }
}

#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE / 3, "it never happened: {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

pub fn is_alive(pid: i32) -> bool {
    std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty())
}

pub fn kill(pid: i32, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid).unwrap(), signal).unwrap();
}

impl Rig {
    pub fn new() -> Self {
        Self::in_folder("project")
    }

    pub fn in_folder(name: &str) -> Self {
        let temporary = tempfile::tempdir().unwrap();
        let root = temporary.path().canonicalize().unwrap();
        std::fs::create_dir(root.join(name)).unwrap();
        Self { workspace: root.join(name), root, _root: temporary, env: Vec::new() }
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_sbx"));
        let is_personal = |name: &str| {
            "ANTHROPIC_ OPENAI_ CLAUDE_CODE_ GEMINI_ GOOGLE_ COPILOT_ OPENROUTER_ KIRO_ GIT_AUTHOR_ GH_ GITHUB_ AWS_ SSH_AUTH"
                .split(' ')
                .any(|start| name.starts_with(start))
        };
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_personal(&name.to_string_lossy())) {
            command.env_remove(name);
        }
        command.env("SBX_HOME", self.root.join("home")).env("SBX_CACHE_DIR", cache()).env("SBX_BACKEND", backend());
        command.args(arguments).current_dir(&self.workspace).envs(self.env.iter().cloned());
        command
    }

    pub fn sbx(&self, arguments: &[&str]) -> Ran {
        finish(&mut self.command(arguments), b"")
    }

    /// The same, for arguments that hold no space.
    pub fn line(&self, words: &str) -> Ran {
        self.sbx(&words.split_whitespace().collect::<Vec<_>>())
    }

    /// The same, with `input` piped in.
    pub fn piped(&self, words: &str, input: &str) -> Ran {
        finish(&mut self.command(&Vec::from_iter(words.split_whitespace())), input.as_bytes())
    }

    /// The status that curl gets in the sandbox `box`.
    #[track_caller]
    pub fn curl(&self, arguments: &str) -> String {
        self.sh(&format!("curl -sS -m 120 -o /dev/null -w '%{{http_code}}' {arguments}")).ok()
    }

    /// Runs a script in the sandbox `box`, which fails at its first failing command.
    pub fn sh(&self, script: &str) -> Ran {
        self.sbx(&["exec", "box", "bash", "-euo", "pipefail", "-c", script])
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.line(&format!("{words} --json")).ok()).unwrap()
    }

    pub fn audited(&self, words: &str) -> Vec<Value> {
        self.line(&format!("audit --json {words}"))
            .ok()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// The supervisor, the VM and the file server.
    pub fn pids(&self, name: &str) -> [i32; 3] {
        let pids = &self.json(&format!("inspect {name}"))["pids"];
        ["supervisor", "vm", "file_server"].map(|role| pids[role].as_i64().unwrap() as i32)
    }

    pub fn folder_of(&self, name: &str) -> PathBuf {
        self.root.join("home/sandboxes").join(name)
    }

    /// A path is taken from the workspace.
    pub fn write(&self, path: &str, content: &str) {
        let path = self.workspace.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.workspace.join(path)).unwrap()
    }

    /// Runs a script on the host, in the workspace, with sbx's variables and a git that has no settings of the user's.
    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        let (template, mut bash) = (self.command(&[]), Command::new("bash"));
        bash.envs(template.get_envs().filter_map(|(name, value)| Some((name, value?)))).current_dir(&self.workspace);
        finish(bash.env("GIT_CONFIG_NOSYSTEM", "1").args(["-euo", "pipefail", "-c", script]), b"").ok()
    }

    /// With one commit, on `main`.
    pub fn with_repository() -> Self {
        let mut rig = Self::new();
        rig.write("../gitconfig", "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n[protocol \"file\"]\nallow = always\n");
        rig.env.push(("GIT_CONFIG_GLOBAL", rig.root.join("gitconfig").to_str().unwrap().into()));
        rig.host("git init -q; echo one > tracked; git add .; git commit -qm first");
        rig
    }

    /// The paths in `sbx diff box` for which `mark` is true, or all of them.
    pub fn changed(&self, mark: Option<&str>) -> Vec<String> {
        let rows = self.json("diff box");
        let marked = rows.as_array().unwrap().iter().filter(|row| mark.is_none_or(|mark| row[mark] == true));
        marked.map(|row| row["path"].as_str().unwrap().to_owned()).collect()
    }

    pub fn logged(&self, name: &str, list: &str) -> Vec<String> {
        let log = self.json(&format!("policy log {name}"));
        log[list].as_array().unwrap().iter().map(|row| row["host"].as_str().unwrap().to_owned()).collect()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.workspace = self.root.clone();
        self.line("rm --all --force --purge");
    }
}
