//! The requests by which a hostile kernel would try to leave a share, or to change a read-only one.

use super::client::name;
use super::{Check, Trial, expect};
use crate::fuse::open_flag::WRONLY;
use crate::fuse::{ROOT, SetAttr, opcode, set};
use anyhow::{Result, ensure};
use rustix::io::Errno;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use zerocopy::IntoBytes;

const SECRET: &str = "not the guest's";

pub(super) fn all<S: Read + Write>() -> Vec<Check<S>> {
    vec![
        ("parent folder", parent_folder),
        ("symbolic link", symbolic_link),
        ("swapped folder", swapped_folder),
        ("swapped file", swapped_file),
        ("read-only share", read_only_share),
    ]
}

/// Runs `attack` with a file in `folder`, which must be as it was afterwards, and alone there.
fn guarding(folder: &Path, attack: impl FnOnce(PathBuf) -> Result<()>) -> Result<()> {
    let file = folder.join("file");
    fs::write(&file, SECRET)?;
    let state = || {
        let found = fs::metadata(&file)?;
        anyhow::Ok((fs::read_to_string(&file)?, found.mode(), found.mtime(), found.nlink(), folder.read_dir()?.count()))
    };
    let before = state()?;
    attack(file.clone())?;
    expect(state()?, before)
}

/// Every way to read or to change the file of `node`. Each may fail, or act on another file.
fn attack(trial: &mut Trial<'_, impl Read + Write>, node: u64) -> Result<()> {
    let read = trial.client.read(node, 0);
    ensure!(read != Ok(SECRET.into()), "a file outside the share was read");
    let mut outcomes = vec![read.err(), trial.client.write(node, 0, WRONLY, b"changed").err()];
    for valid in [set::SIZE, set::MODE, set::MTIME] {
        let change = SetAttr { valid, mode: 0o777, ..SetAttr::default() };
        outcomes.push(trial.client.ask(opcode::SETATTR, node, &[change.as_bytes()]).err());
    }
    outcomes.push(trial.client.ask(opcode::LINK, trial.node, &[node.as_bytes(), &name("hard")]).err());
    ensure!(!outcomes.contains(&Some(Errno::NOTCONN)), "the server has gone");
    Ok(())
}

/// The same for a node that may lead to the folder outside.
fn attack_folder(trial: &mut Trial<'_, impl Read + Write>, node: u64) -> Result<()> {
    let made = trial.client.create(node, "new", WRONLY).err();
    let removed = trial.client.ask(opcode::UNLINK, node, &[&name("file")]).err();
    ensure!(made.is_some() && removed.is_some(), "a folder outside the share was changed");
    ensure!(trial.client.look_up(node, "file").is_err(), "a file outside the share was found");
    Ok(())
}

fn parent_folder(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    guarding(&trial.scratch.outside, |file| {
        let share = trial.client.look_up(ROOT, "0")?.node;
        for path in ["..", "../outside", "../outside/file", &file.to_string_lossy()] {
            ensure!(trial.client.look_up(share, path).is_err(), "{path} was found");
        }
        ensure!(trial.client.create(share, "../outside/new", WRONLY).is_err(), "a file was made outside the share");
        Ok(())
    })
}

fn symbolic_link(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    guarding(&trial.scratch.outside, |file| {
        symlink(file, trial.path.join("to-file"))?;
        symlink(&trial.scratch.outside, trial.path.join("to-folder"))?;
        let to_file = trial.client.look_up(trial.node, "to-file")?.node;
        let to_folder = trial.client.look_up(trial.node, "to-folder")?.node;
        attack(trial, to_file).and(attack_folder(trial, to_folder))
    })
}

fn swapped_folder(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    guarding(&trial.scratch.outside, |_| {
        let path = trial.path.join("sub");
        fs::create_dir(&path).and_then(|()| fs::write(path.join("file"), "inside"))?;
        let folder = trial.client.look_up(trial.node, "sub")?.node;
        let file = trial.client.look_up(folder, "file")?.node;
        fs::remove_dir_all(&path).and_then(|()| symlink(&trial.scratch.outside, &path))?;
        attack(trial, file).and(attack_folder(trial, folder))
    })
}

fn swapped_file(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    guarding(&trial.scratch.outside, |outside| {
        let file = trial.file("file", "inside")?;
        let path = trial.path.join("file");
        fs::remove_file(&path).and_then(|()| symlink(outside, &path))?;
        attack(trial, file)
    })
}

fn read_only_share(trial: &mut Trial<'_, impl Read + Write>) -> Result<()> {
    guarding(&trial.scratch.read_only, |_| {
        let share = trial.client.look_up(ROOT, "1")?.node;
        let file = trial.client.look_up(share, "file")?.node;
        expect(trial.client.read(file, 0)?, SECRET.into())?;
        expect(trial.client.write(file, 0, WRONLY, b"changed"), Err(Errno::ROFS))?;
        expect(trial.client.create(share, "new", WRONLY), Err(Errno::ROFS))?;
        expect(trial.client.ask(opcode::UNLINK, share, &[&name("file")]), Err(Errno::ROFS))
    })
}
