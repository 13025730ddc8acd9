//! A private sbx home and workspace for one test. All tests share one cache, so images are built once.

use rustix::process::Signal;
use serde_json::Value;
use std::cell::Cell;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Once;
use std::time::{Duration, Instant};

pub const SBX: &str = env!("CARGO_BIN_EXE_sbx");

// The timeouts are only there so that a hang fails. Nothing here measures speed.
const COMMAND_TIMEOUT: Duration = Duration::from_mins(4);
/// For building an image, and for the commands of the slow tests, which install whole toolchains.
pub const LONG_TIMEOUT: Duration = Duration::from_mins(20);
const EVENTUALLY_TIMEOUT: Duration = Duration::from_secs(100);

/// What sbx says when a guest did not start in the way that it tried first.
const BOOT_RETRIES: [&str; 4] = ["trying again", "booting cold", "cannot be resumed", "is used instead"];

thread_local! {
    static EXPECTS_BOOT_RETRY: Cell<bool> = const { Cell::new(false) };
}

pub struct Rig {
    pub root: PathBuf,
    pub workspace: PathBuf,
    pub env: Vec<(&'static str, String)>,
    /// The test that made it, for reports from threads that have no name.
    owner: String,
    /// Runs `clean-up.sh`, which acts once its input is closed.
    cleaner: Child,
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

/// Emulation, whatever the host has. Only the lab says otherwise.
pub fn backend() -> String {
    std::env::var("SBX_TEST_BACKEND").unwrap_or("tcg".into())
}

/// That of the guests, as `--arch` has it.
pub fn arch() -> String {
    let own = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    std::env::var("SBX_TEST_ARCH").unwrap_or(own.into())
}

pub fn is_emulated() -> bool {
    backend() == "tcg"
}

pub fn command_timeout() -> Duration {
    // In the lab, everything is emulated twice.
    if env!("CARGO_CRATE_NAME") == "sbx" && is_emulated() { COMMAND_TIMEOUT } else { LONG_TIMEOUT }
}

/// The harness names each test's thread after it.
pub fn test_name() -> String {
    std::thread::current().name().unwrap_or("a test's thread").into()
}

/// Shows `event` even if the test passes. The harness captures only the printing macros, so this writes to the stream.
pub fn report(test: &str, event: &str) {
    std::io::stderr().write_all(format!("\nRETRY in {test}: {event}\n").as_bytes()).unwrap();
}

/// Reports each line of `output` in which sbx says that it retried a boot, or fell back to another kind.
pub fn report_boot_retries(test: &str, output: &str) {
    if EXPECTS_BOOT_RETRY.get() {
        return;
    }
    for line in output.lines().filter(|line| BOOT_RETRIES.iter().any(|words| line.contains(words))) {
        report(test, line);
    }
}

/// For a test that provokes one, which is then not reported.
pub fn expecting_boot_retry<T>(work: impl FnOnce() -> T) -> T {
    EXPECTS_BOOT_RETRY.set(true);
    let result = work();
    EXPECTS_BOOT_RETRY.set(false);
    result
}

/// Runs `command` to its end, with `input` piped in.
#[track_caller]
pub fn finish(command: &mut Command, input: &[u8]) -> Ran {
    finish_within(command_timeout(), command, input)
}

#[track_caller]
pub fn finish_within(timeout: Duration, command: &mut Command, input: &[u8]) -> Ran {
    finish_for(&test_name(), timeout, command, input)
}

#[track_caller]
fn finish_for(test: &str, timeout: Duration, command: &mut Command, input: &[u8]) -> Ran {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let pid = child.id() as i32;
    let mut stdin = child.stdin.take().unwrap();
    let input = input.to_vec();
    // A command need not read its input, so a failed write is no fault.
    std::thread::spawn(move || stdin.write_all(&input));
    let (sender, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(child.wait_with_output().unwrap()));
    let Ok(output) = ended.recv_timeout(timeout) else {
        kill(pid, Signal::KILL);
        // Its children may keep the pipes open, and then there is no output to show.
        let output = ended.recv_timeout(Duration::from_secs(5));
        panic!("{:?} {:?} did not end within {timeout:?}: {output:#?}", command.get_program(), command.get_args());
    };
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let status = output.status.code().unwrap_or_else(|| -output.status.signal().unwrap());
    let ran = Ran { status, out: text(&output.stdout), err: text(&output.stderr) };
    report_boot_retries(test, &ran.err);
    ran
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < EVENTUALLY_TIMEOUT, "it never happened: {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

pub fn is_alive(pid: i32) -> bool {
    !sbx_host::process::has_ended(pid as u32)
}

pub fn kill(pid: i32, signal: Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid).unwrap(), signal).unwrap();
}

/// Builds the image of `agent` unless the cache has it, which takes longer than a command may.
#[track_caller]
pub fn prepare(agent: &str) {
    finish_within(LONG_TIMEOUT, &mut Rig::without_guest().command(&["prepare", agent]), b"").ok();
}

impl Rig {
    pub fn new() -> Self {
        Self::in_folder("project")
    }

    pub fn in_folder(name: &str) -> Self {
        static BASE_IMAGE: Once = Once::new();
        // So that no test's command has to allow for that build. The lab is handed the image.
        if is_emulated() {
            BASE_IMAGE.call_once_force(|_| prepare("shell"));
        }
        Self::empty(name)
    }

    /// For a test that boots nothing, and so need not wait for the base image.
    pub fn without_guest() -> Self {
        Self::empty("project")
    }

    fn empty(workspace: &str) -> Self {
        let root = tempfile::tempdir().unwrap().keep().canonicalize().unwrap();
        let mut cleaner = Command::new("sh");
        cleaner.args(["-c", include_str!("clean-up.sh"), "clean-up", SBX]).arg(&root);
        cleaner.env("SBX_CACHE_DIR", cache()).env("SBX_BACKEND", backend()).current_dir("/");
        // In a process group of its own, it outlives a Ctrl-C.
        let cleaner = cleaner.stdin(Stdio::piped()).process_group(0).spawn().unwrap();
        let workspace = root.join(workspace);
        std::fs::create_dir(&workspace).unwrap();
        Self { root, workspace, env: Vec::new(), owner: test_name(), cleaner }
    }

    /// Any program, in the workspace, with the environment that sbx gets.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let is_personal = |name: &str| {
            "ANTHROPIC_ OPENAI_ CLAUDE_CODE_ GEMINI_ GOOGLE_ COPILOT_ OPENROUTER_ KIRO_ GIT_AUTHOR_ GH_ GITHUB_ AWS_ SSH_AUTH"
                .split(' ')
                .any(|start| name.starts_with(start))
        };
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_personal(&name.to_string_lossy())) {
            command.env_remove(name);
        }
        command.env("SBX_HOME", self.root.join("home")).env("SBX_CACHE_DIR", cache()).env("SBX_BACKEND", backend());
        command.env("SBX_ARCH", arch());
        // No notification reaches the desktop of whoever runs the tests.
        command.env("DBUS_SESSION_BUS_ADDRESS", format!("unix:path={}/bus", self.root.display()));
        command.current_dir(&self.workspace).envs(self.env.iter().cloned());
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(SBX);
        command.args(arguments);
        command
    }

    #[track_caller]
    fn finish(&self, command: &mut Command, input: &str) -> Ran {
        let thread = std::thread::current();
        finish_for(thread.name().unwrap_or(&self.owner), command_timeout(), command, input.as_bytes())
    }

    #[track_caller]
    pub fn sbx(&self, arguments: &[&str]) -> Ran {
        self.finish(&mut self.command(arguments), "")
    }

    /// The same, for arguments that hold no space.
    pub fn line(&self, words: &str) -> Ran {
        self.sbx(&words.split_whitespace().collect::<Vec<_>>())
    }

    /// The same, with `input` piped in.
    pub fn piped(&self, words: &str, input: &str) -> Ran {
        self.finish(&mut self.command(&Vec::from_iter(words.split_whitespace())), input)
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

    /// Runs a script on the host, in the workspace, with sbx's environment and a git that has no settings of the user's.
    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        let mut bash = self.program("bash");
        self.finish(bash.env("GIT_CONFIG_NOSYSTEM", "1").args(["-euo", "pipefail", "-c", script]), "").ok()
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

    /// Each trash entry's name, and whether it has a disk. The newest is first.
    pub fn trash(&self) -> Vec<String> {
        let describe = |entry: &Value| format!("{} {}", entry["name"].as_str().unwrap(), entry["has_disk"]);
        self.json("trash ls").as_array().unwrap().iter().map(describe).collect()
    }

    /// The hosts that `sbx policy log` lists as `allowed` or `blocked`.
    pub fn logged(&self, name: &str, list: &str) -> Vec<String> {
        let log = self.json(&format!("policy log {name}"));
        log[list].as_array().unwrap().iter().map(|row| row["host"].as_str().unwrap().to_owned()).collect()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        drop(self.cleaner.stdin.take());
        self.cleaner.wait().unwrap();
    }
}
