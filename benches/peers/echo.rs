//! A key's way from the user's terminal through `sbx exec`, the supervisor and the channel, and its echo's way back.

use crate::process::Running;
use crate::rig::Rig;
use crate::support::pty;
use sbx_protocol::channel::Stream;
use sbx_protocol::frame::Frame;
use std::fs::File;
use std::io::{Read, Write};
use std::time::{Duration, Instant};

const KEYS: usize = 1000;
const KEY_GAP: Duration = Duration::from_millis(2);
/// Neither is part of an escape sequence or a message of sbx's.
const PROMPT: u8 = b'%';
const KEY: u8 = b'*';

/// The guest's side.
pub async fn serve(mut stream: Stream) -> anyhow::Result<()> {
    Frame::Output(vec![PROMPT]).write(&mut stream).await?;
    loop {
        if let Frame::Input(keys) = Frame::read(&mut stream).await? {
            Frame::Taken(keys.len() as u32).write(&mut stream).await?;
            Frame::Output(keys).write(&mut stream).await?;
        }
    }
}

pub struct Typist {
    _client: Running,
    terminal: File,
}

impl Typist {
    pub fn attach(rig: &Rig) -> Self {
        let (client, terminal, _) = pty::spawn(rig.command(&["exec", "-it", "box", "cat"]));
        let mut typist = Self { _client: Running(client), terminal };
        typist.wait_for(PROMPT);
        typist
    }

    fn wait_for(&mut self, wanted: u8) {
        let mut shown = [0; 256];
        loop {
            let count = self.terminal.read(&mut shown).unwrap();
            if shown[..count].contains(&wanted) {
                return;
            }
        }
    }

    /// The seconds that each of many keys takes to show.
    pub fn echoes(&mut self) -> Vec<f64> {
        let press = |_| {
            std::thread::sleep(KEY_GAP);
            let start = Instant::now();
            self.terminal.write_all(&[KEY]).unwrap();
            self.wait_for(KEY);
            start.elapsed().as_secs_f64()
        };
        (0..KEYS).map(press).collect()
    }
}
