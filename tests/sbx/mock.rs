//! The scripted model API of `mock_model.py`, on loopback, under its own CA.

use crate::rig::Rig;
use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

pub const KEY: &str = "sk-real-6f1c9e0b7a2d4c58-never-in-a-guest";
const HOSTS: [&str; 5] = ["api.anthropic.com", "api.openai.com", "allowed.test", "denied.test", "unlisted.test"];

pub struct Mock {
    child: Child,
    log: PathBuf,
    pub port: u16,
}

impl Mock {
    /// Has `rig` trust it. An agent that asks it anything is told to run `command`.
    pub fn start(rig: &mut Rig, command: &str) -> Self {
        let (folder, log) = (rig.root.join("mock"), rig.root.join("mock.log"));
        let mut python = Command::new("python3");
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mock_model.py"));
        python.args(["--key-value", KEY, "--run", command, "--hosts", &HOSTS.join(",")]);
        let mut child = python
            .arg("--log")
            .arg(&log)
            .arg("--make-ca")
            .arg(&folder)
            .stdout(Stdio::piped())
            .spawn()
            .expect("the tests need python3");
        let mut port = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut port).unwrap();
        // Behind an inspecting proxy, the registries need the host's roots too.
        let host_roots = std::env::var_os("SSL_CERT_FILE").and_then(|path| std::fs::read_to_string(path).ok());
        let roots = std::fs::read_to_string(folder.join("ca.pem")).unwrap() + &host_roots.unwrap_or_default();
        std::fs::write(folder.join("roots.pem"), roots).unwrap();
        rig.env.push(("SSL_CERT_FILE", folder.join("roots.pem").to_str().unwrap().into()));
        Self { child, log, port: port.trim().parse().unwrap() }
    }

    /// Sends each of its names to it. That allows none of them.
    pub fn flags(&self) -> String {
        HOSTS.map(|host| format!("--add-host {host}=127.0.0.1:{}", self.port)).join(" ")
    }

    pub fn requests(&self) -> Vec<Value> {
        let log = std::fs::read_to_string(&self.log).unwrap_or_default();
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}
